// fi_rma(3). It checks each call's local and remote ranges, and hands them to protocol/rma.h.

#include "protocol/rma.h"

#include "ofi/arguments.h"
#include "ofi/gpu_buffers.h"

namespace ibx::ofi {
namespace {

struct Call {
    uint64_t flags; // with FI_READ or FI_WRITE
    fi_addr_t peer;
    void* context;
    uint64_t data;
};

constexpr uint64_t request_flags(uint64_t flags) {
    return FI_RMA | (flags & FI_READ ? flags & ~FI_INJECT : flags);
}

[[gnu::always_inline]] inline ssize_t post_located(Ep& ep, const Buffer& memory, fi_addr_t to,
                                                   const RemoteAccess& access) {
    return post_if_admitted(ep.peer_at(to), false, 0, [&](Peer& peer) { post_rma(peer, memory, access); });
}

ssize_t post(Ep& ep, const Buffer& memory, std::span<const Target> targets, const Call& call) {
    ep.permit(call.flags & (FI_READ | FI_WRITE));
    const uint64_t flags = request_flags(call.flags);
    check_inject_size(flags, memory.size());
    const RemoteAccess access{flags, call.data, call.context, targets};
    if (!ep.has_gpus) [[likely]]
        return post_located(ep, memory, call.peer, access);
    return with_located(ep, memory, flags, [&ep, access, to = call.peer](const Buffer& located) {
        return post_located(ep, located, to, access);
    });
}

// One local and one remote range, which may skip the outbox. The caller holds the worker's lock.
[[gnu::always_inline]] inline ssize_t post_piece(Ep& ep, const void* start, void* descriptor,
                                                 const Target& target, const Call& call) {
    const uint64_t flags = request_flags(call.flags);
    Peer* peer = ep.core->peers.known_route(call.peer);
    const bool plain = peer && start && (ep.on_host & flags & (FI_READ | FI_WRITE)) &&
                       (!(flags & FI_INJECT) || target.length <= kInjectSize);
    if (plain && start_small_rma(*peer, start, target, flags, call.context)) return 0;
    check_memory(start, target.length);
    return post(ep, {start, target.length, descriptor}, {&target, 1}, call);
}

ssize_t post_one(Ep& ep, const void* start, size_t length, void* descriptor, uint64_t address, uint64_t key,
                 const Call& call) {
    return locked(ep.worker->lock, [&] {
        return post_piece(ep, start, descriptor, {address, length, key}, call);
    });
}

[[gnu::noinline]] ssize_t post_pieces(Ep& ep, const fi_msg_rma& pieces, const Call& call) {
    const Buffer memory = gather(pieces.msg_iov, pieces.desc, pieces.iov_count);
    const Targets targets = gather_targets(pieces.rma_iov, pieces.rma_iov_count);
    require(targets.length == memory.size(), "the local and the remote iovecs differ in total length");
    return post(ep, memory, targets.span(), call);
}

template <uint64_t direction, typename Pointer>
ssize_t transfer(fid_ep* handle, Pointer start, size_t length, void* descriptor, fi_addr_t peer,
                 uint64_t address, uint64_t key, void* context) {
    Ep& ep = Ep::from(handle);
    return post_one(ep, start, length, descriptor, address, key,
                    {direction | ep.transmit.defaults, peer, context});
}

template <uint64_t direction>
ssize_t transfer_vector(fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t peer,
                        uint64_t address, uint64_t key, void* context) {
    return Ep::data_call(handle, [&](Ep& ep) {
        const Buffer memory = gather(iov, descriptors, count);
        const Target target{address, memory.size(), key};
        return post(ep, memory, {&target, 1}, {direction | ep.transmit.defaults, peer, context});
    });
}

template <uint64_t direction>
ssize_t transfer_described(fid_ep* handle, const fi_msg_rma* pieces, uint64_t flags) {
    Ep& ep = Ep::from(handle);
    return locked(
        ep.worker->lock, [&]() __attribute__((always_inline)) {
            require(pieces, "the call's description is null");
            constexpr uint64_t kAllowed = FI_RMA | (direction == FI_READ ? kReadFlags : kWriteFlags);
            const Call call{direction | memory_flags(ep, flags, kAllowed), pieces->addr, pieces->context,
                            pieces->data};
            const iovec* local = pieces->iov_count == 1 ? pieces->msg_iov : nullptr;
            const fi_rma_iov* remote = pieces->rma_iov_count == 1 ? pieces->rma_iov : nullptr;
            if (!local || !remote || local->iov_len != remote->len) return post_pieces(ep, *pieces, call);
            return post_piece(ep, local->iov_base, pieces->desc ? *pieces->desc : nullptr,
                              {remote->addr, remote->len, remote->key}, call);
        });
}

ssize_t inject(fid_ep* handle, const void* start, size_t length, fi_addr_t peer, uint64_t address,
               uint64_t key) {
    Ep& ep = Ep::from(handle);
    return post_one(ep, start, length, nullptr, address, key, {FI_WRITE | memory_inject_flags(ep), peer});
}

ssize_t write_with_data(fid_ep* handle, const void* start, size_t length, void* descriptor, uint64_t data,
                        fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
    Ep& ep = Ep::from(handle);
    const uint64_t flags = FI_WRITE | FI_REMOTE_CQ_DATA | ep.transmit.defaults;
    return post_one(ep, start, length, descriptor, address, key, {flags, peer, context, data});
}

ssize_t inject_with_data(fid_ep* handle, const void* start, size_t length, uint64_t data, fi_addr_t peer,
                         uint64_t address, uint64_t key) {
    Ep& ep = Ep::from(handle);
    const uint64_t flags = FI_WRITE | FI_REMOTE_CQ_DATA | memory_inject_flags(ep);
    return post_one(ep, start, length, nullptr, address, key, {flags, peer, nullptr, data});
}

} // namespace

fi_ops_rma rma_ops{
    .size = sizeof(fi_ops_rma),
    .read = transfer<FI_READ, void*>,
    .readv = transfer_vector<FI_READ>,
    .readmsg = transfer_described<FI_READ>,
    .write = transfer<FI_WRITE, const void*>,
    .writev = transfer_vector<FI_WRITE>,
    .writemsg = transfer_described<FI_WRITE>,
    .inject = inject,
    .writedata = write_with_data,
    .injectdata = inject_with_data,
};

} // namespace ibx::ofi
