// fi_msg(3) and fi_tagged(3). The calls with one buffer are the small-message path.

#include "ofi/arguments.h"
#include "protocol/receive.h"
#include "protocol/send.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kSendUntagged = FI_SEND | FI_MSG;
constexpr uint64_t kSendTagged = FI_SEND | FI_TAGGED;

// A copy for a slow branch, so that the fast one can keep the original in registers.
[[gnu::always_inline]] inline Message spilled(const Message& message) {
    return {message.flags, message.tag, message.data, message.context};
}

ssize_t send_through_outbox(Peer& to, const Buffer& payload, const Message& message) {
    return post_or_try_again(to, true, payload.size(),
                             [&](Peer& peer) { post_send(peer, payload, message); });
}

ssize_t send_buffer(Ep& ep, const Buffer& payload, fi_addr_t to, const Message& message) {
    ep.permit(FI_SEND);
    check_inject_size(message.flags, payload.size());
    return send_through_outbox(ep.peer_at(to), payload, message);
}

[[gnu::noinline]] ssize_t send_with_care(Ep& ep, const void* payload, size_t length, void* descriptor,
                                         fi_addr_t to, const Message& message) {
    check_memory(payload, length);
    return send_buffer(ep, {payload, length, descriptor}, to, message);
}

[[gnu::always_inline]] inline ssize_t send_one(Ep& ep, const void* payload, size_t length, void* descriptor,
                                               fi_addr_t to, const Message& message) {
    return locked(
        ep.worker.lock, [&]() __attribute__((always_inline))->ssize_t {
            Peer* peer = ep.core->peers.known_route(to);
            const bool plain = peer && (ep.permitted & FI_SEND) && (payload || length == 0) &&
                               (!(message.flags & FI_INJECT) || length <= kInjectSize);
            if (plain && may_skip_outbox<Tier::immediate>(*peer, length, message.flags) &&
                send_eager<Tier::immediate>(*peer, message, Contiguous{payload, length})) [[likely]]
                return 0;
            return send_with_care(ep, payload, length, descriptor, to, spilled(message));
        });
}

[[gnu::noinline]] ssize_t send_gathered(Ep& ep, const iovec* iov, void** descriptors, size_t count,
                                        fi_addr_t to, const Message& message) {
    return locked(ep.worker.lock,
                  [&] { return send_buffer(ep, gather(iov, descriptors, count), to, message); });
}

[[gnu::always_inline]] inline ssize_t send_vector(Ep& ep, const iovec* iov, void** descriptors, size_t count,
                                                  fi_addr_t to, const Message& message) {
    if (count == 1 && iov)
        return send_one(ep, iov->iov_base, iov->iov_len, descriptors ? *descriptors : nullptr, to, message);
    return send_gathered(ep, iov, descriptors, count, to, spilled(message));
}

template <uint64_t flags>
[[gnu::noinline]] ssize_t inject_with_care(Ep& ep, const void* payload, size_t length, fi_addr_t to,
                                           uint64_t tag, uint64_t data) {
    return send_one(ep, payload, length, nullptr, to, {flags | FI_INJECT | ep.inject_level, tag, data});
}

// The message is read back from its frame, so that the caller need keep no argument across the link's call.
[[gnu::noinline]] ssize_t queue_inject(Peer& peer, const ShortFrame& frame, uint64_t flags) {
    return caught([&] {
        FrameReader reader({frame.bytes, frame.size});
        const auto envelope = reader.take<wire::Envelope>();
        const Buffer payload(reader.rest().data(), reader.rest().size(), nullptr);
        return send_through_outbox(peer, payload, {flags | FI_INJECT, envelope.tag, envelope.data});
    });
}

template <uint64_t flags>
[[gnu::always_inline]] inline ssize_t inject(fid_ep* handle, const void* payload, size_t length, fi_addr_t to,
                                             uint64_t tag, uint64_t data) {
    Ep& ep = Ep::from(handle);
    if (const BiasedLock::Bias held(ep.worker.lock); held) [[likely]] {
        Peer* peer = ep.core->peers.known_route(to);
        if (peer && (ep.permitted & FI_SEND) && (payload || length == 0) &&
            may_skip_outbox<Tier::inject>(*peer, length, flags)) [[likely]] {
            ShortFrame frame;
            const bool sent =
                send_eager<Tier::inject>(*peer, {flags, tag, data}, Contiguous{payload, length}, &frame);
            return sent ? 0 : queue_inject(*peer, frame, flags);
        }
    }
    return inject_with_care<flags>(ep, payload, length, to, tag, data);
}

[[gnu::always_inline]] inline ssize_t send_described(fid_ep* handle, const auto* call, uint64_t flags,
                                                     uint64_t kind, uint64_t tag) {
    Ep& ep = Ep::from(handle);
    return caught([&]() __attribute__((always_inline)) {
        const Message message{kind | transmit_flags(ep, flags, kTransmitFlags | kind), tag,
                              flags & FI_REMOTE_CQ_DATA ? call->data : 0, call->context};
        return send_vector(ep, call->msg_iov, call->desc, call->iov_count, call->addr, message);
    });
}

struct Wanted {
    uint64_t flags;
    fi_addr_t source;
    uint64_t tag;
    uint64_t ignore;
    void* context;
};

bool is_directed(const Ep& ep, fi_addr_t source) {
    return source != FI_ADDR_UNSPEC && (ep.permitted & FI_DIRECTED_RECV);
}

uint64_t receive_flags(const Ep& ep, uint64_t kind) {
    return kind | (ep.receive.defaults & (kind == FI_TAGGED ? FI_COMPLETION : ~uint64_t{0}));
}

// All of a receive but its buffer.
[[gnu::always_inline]] inline Operation& take_receive(Worker& worker, const Wanted& wanted, Peer* source) {
    Operation& receive =
        worker.operations.take(Role::receive, FI_RECV | wanted.flags, wanted.context, source);
    receive.as_receive().tag = wanted.tag;
    receive.as_receive().ignore = wanted.ignore;
    return receive;
}

[[gnu::always_inline]] inline Operation& take_receive(Ep& ep, const Wanted& wanted) {
    ep.permit(FI_RECV);
    return take_receive(ep.worker, wanted,
                        is_directed(ep, wanted.source) ? &ep.peer_at(wanted.source) : nullptr);
}

template <uint64_t kind>
[[gnu::noinline]] ssize_t receive_with_care(fid_ep* handle, void* buffer, size_t length, void* descriptor,
                                            fi_addr_t from, uint64_t tag, uint64_t ignore, void* context) {
    Ep& ep = Ep::from(handle);
    return locked(
        ep.worker.lock, [&]() __attribute__((always_inline))->ssize_t {
            require(buffer || length == 0, "the buffer is null");
            Operation& receive = take_receive(ep, {receive_flags(ep, kind), from, tag, ignore, context});
            receive.buffer.assign(buffer, length, descriptor);
            post_receive(ep.core->matcher, receive);
            return 0;
        });
}

template <uint64_t kind>
ssize_t receive_one(fid_ep* handle, void* buffer, size_t length, void* descriptor, fi_addr_t from,
                    uint64_t tag, uint64_t ignore, void* context) {
    Ep& ep = Ep::from(handle);
    Worker& worker = ep.worker;
    if (const BiasedLock::Bias held(worker.lock); held && buffer && (ep.permitted & FI_RECV)) [[likely]] {
        const bool directed = is_directed(ep, from);
        Peer* source = directed ? ep.core->peers.known_route(from) : nullptr;
        const Wanted wanted{receive_flags(ep, kind), from, tag, ignore, context};
        if ((source || !directed) && worker.operations.has_spare() &&
            only_waits(ep.core->matcher, wanted.flags)) [[likely]] {
            Operation& receive = take_receive(worker, wanted, source);
            receive.buffer.assign(buffer, length, descriptor);
            receive.as_receive().posted_at = worker.scheduler.age_in_seconds;
            ep.core->matcher.inbox(kind == FI_TAGGED).posted.add(receive);
            return 0;
        }
    }
    return receive_with_care<kind>(handle, buffer, length, descriptor, from, tag, ignore, context);
}

ssize_t receive_vector(Ep& ep, const iovec* iov, void** descriptors, size_t count, Wanted wanted) {
    return locked(ep.worker.lock, [&] {
        const uint64_t flags = wanted.flags;
        require(!(flags & FI_MULTI_RECV) || count == 1, "a multi-receive buffer is one iovec");
        require(!(flags & FI_DISCARD) || bool(flags & FI_PEEK) != bool(flags & FI_CLAIM),
                "FI_DISCARD needs either FI_PEEK or FI_CLAIM", FI_EBADFLAGS);
        require(!(flags & FI_CLAIM) || wanted.context, "FI_CLAIM needs a context");
        const Buffer buffer = flags & (FI_PEEK | FI_DISCARD) ? Buffer() : gather(iov, descriptors, count);
        if ((flags & (FI_PEEK | FI_CLAIM)) == FI_CLAIM)
            wanted.source = FI_ADDR_UNSPEC; // the context says it all

        if (flags & FI_PEEK) ep.worker.poll(); // before the source is looked up, as it can merge two peers
        Operation& receive = take_receive(ep, wanted);
        receive.buffer = buffer;
        if (flags & FI_PEEK) {
            peek(ep.core->matcher, receive);
        } else if (flags & FI_CLAIM) {
            receive_claimed(ep.core->matcher, receive);
        } else {
            post_receive(ep.core->matcher, receive);
        }
        return 0;
    });
}

ssize_t receive_described(fid_ep* handle, const auto* call, uint64_t flags, uint64_t own_flags,
                          Wanted wanted) {
    Ep& ep = Ep::from(handle);
    return caught([&] {
        require_flags(flags, kReceiveFlags | wanted.flags | own_flags);
        wanted.flags |= (flags & (FI_COMPLETION | own_flags)) | ep.receive.forced;
        return receive_vector(ep, call->msg_iov, call->desc, call->iov_count, wanted);
    });
}

} // namespace

fi_ops_msg message_ops{
    .size = sizeof(fi_ops_msg),
    .recv =
        [](fid_ep* handle, void* buffer, size_t length, void* descriptor, fi_addr_t from, void* context) {
            return receive_one<FI_MSG>(handle, buffer, length, descriptor, from, 0, 0, context);
        },
    .recvv =
        [](fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t from,
           void* context) {
            Ep& ep = Ep::from(handle);
            return receive_vector(ep, iov, descriptors, count,
                                  {receive_flags(ep, FI_MSG), from, 0, 0, context});
        },
    .recvmsg = [](fid_ep* handle, const fi_msg* call, uint64_t flags) -> ssize_t {
        if (!call) return -FI_EINVAL;
        return receive_described(handle, call, flags, FI_MULTI_RECV,
                                 {FI_MSG, call->addr, 0, 0, call->context});
    },
    .send =
        [](fid_ep* handle, const void* payload, size_t length, void* descriptor, fi_addr_t to,
           void* context) {
            Ep& ep = Ep::from(handle);
            return send_one(ep, payload, length, descriptor, to,
                            {kSendUntagged | ep.transmit.defaults, 0, 0, context});
        },
    .sendv =
        [](fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t to, void* context) {
            Ep& ep = Ep::from(handle);
            return send_vector(ep, iov, descriptors, count, to,
                               {kSendUntagged | ep.transmit.defaults, 0, 0, context});
        },
    .sendmsg = [](fid_ep* handle, const fi_msg* call, uint64_t flags) -> ssize_t {
        return call ? send_described(handle, call, flags, kSendUntagged, 0) : -FI_EINVAL;
    },
    .inject = [](fid_ep* handle, const void* payload, size_t length,
                 fi_addr_t to) { return inject<kSendUntagged>(handle, payload, length, to, 0, 0); },
    .senddata =
        [](fid_ep* handle, const void* payload, size_t length, void* descriptor, uint64_t data, fi_addr_t to,
           void* context) {
            Ep& ep = Ep::from(handle);
            return send_one(ep, payload, length, descriptor, to,
                            {kSendUntagged | FI_REMOTE_CQ_DATA | ep.transmit.defaults, 0, data, context});
        },
    .injectdata =
        [](fid_ep* handle, const void* payload, size_t length, uint64_t data, fi_addr_t to) {
            return inject<kSendUntagged | FI_REMOTE_CQ_DATA>(handle, payload, length, to, 0, data);
        },
};

fi_ops_tagged tagged_ops{
    .size = sizeof(fi_ops_tagged),
    .recv = receive_one<FI_TAGGED>,
    .recvv =
        [](fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t from, uint64_t tag,
           uint64_t ignore, void* context) {
            Ep& ep = Ep::from(handle);
            return receive_vector(ep, iov, descriptors, count,
                                  {receive_flags(ep, FI_TAGGED), from, tag, ignore, context});
        },
    .recvmsg = [](fid_ep* handle, const fi_msg_tagged* call, uint64_t flags) -> ssize_t {
        if (!call) return -FI_EINVAL;
        return receive_described(handle, call, flags, FI_PEEK | FI_CLAIM | FI_DISCARD,
                                 {FI_TAGGED, call->addr, call->tag, call->ignore, call->context});
    },
    .send =
        [](fid_ep* handle, const void* payload, size_t length, void* descriptor, fi_addr_t to, uint64_t tag,
           void* context) {
            Ep& ep = Ep::from(handle);
            return send_one(ep, payload, length, descriptor, to,
                            {kSendTagged | ep.transmit.defaults, tag, 0, context});
        },
    .sendv =
        [](fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t to, uint64_t tag,
           void* context) {
            Ep& ep = Ep::from(handle);
            return send_vector(ep, iov, descriptors, count, to,
                               {kSendTagged | ep.transmit.defaults, tag, 0, context});
        },
    .sendmsg = [](fid_ep* handle, const fi_msg_tagged* call, uint64_t flags) -> ssize_t {
        return call ? send_described(handle, call, flags, kSendTagged, call->tag) : -FI_EINVAL;
    },
    .inject = [](fid_ep* handle, const void* payload, size_t length, fi_addr_t to,
                 uint64_t tag) { return inject<kSendTagged>(handle, payload, length, to, tag, 0); },
    .senddata =
        [](fid_ep* handle, const void* payload, size_t length, void* descriptor, uint64_t data, fi_addr_t to,
           uint64_t tag, void* context) {
            Ep& ep = Ep::from(handle);
            return send_one(ep, payload, length, descriptor, to,
                            {kSendTagged | FI_REMOTE_CQ_DATA | ep.transmit.defaults, tag, data, context});
        },
    .injectdata =
        [](fid_ep* handle, const void* payload, size_t length, uint64_t data, fi_addr_t to, uint64_t tag) {
            return inject<kSendTagged | FI_REMOTE_CQ_DATA>(handle, payload, length, to, tag, data);
        },
};

} // namespace ibx::ofi
