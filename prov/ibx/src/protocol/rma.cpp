#include "protocol/rma.h"

#include <algorithm>

#include "protocol/rendezvous.h"
#include "session/loss.h"

namespace ibx {
namespace {

bool may_go_one_sided(const Peer& peer, size_t length, uint64_t flags) {
    return peer.session.one_sided && length > 0 && !(flags & FI_REMOTE_CQ_DATA);
}

bool has_adapter_key(const wire::Target& target) { return target.key & Regions::kHasAdapterKey; }

Fragment fragment_of(const wire::Target& target) {
    return {target.address, target.length, static_cast<uint32_t>(target.key)};
}

bool may_go_one_sided(const Operation& request) {
    return may_go_one_sided(*request.peer, request.length, request.flags) &&
           std::all_of(request.targets.begin(), request.targets.end(), has_adapter_key);
}

// Tells the link how the request is to end.
[[gnu::always_inline]] inline void set_manner(Direct& direct, const Peer& peer, uint64_t flags) {
    const bool writes = flags & FI_WRITE;
    const bool completes_early = peer.connection->traits.confirmation == Confirmation::never;
    const bool awaited = (flags & FI_COMPLETION) || peer.endpoint.counters.write;
    direct.visible =
        writes && (flags & (FI_DELIVERY_COMPLETE | (completes_early ? FI_TRANSMIT_COMPLETE : 0)));
    direct.quiet =
        writes && direct.bounced && !awaited && peer.session.rma_launched < peer.endpoint.queue_size / 2;
    direct.more = flags & FI_MORE;
}

bool start_one_sided(Operation& request) {
    Peer& peer = *request.peer;
    const bool writes = request.role == Role::write;
    std::optional<Access> access;
    if (request.length > kMaxBouncedTransfer) access = writes ? Access::none : Access::local_write;
    if (!expose(request, request.length, access)) return false;

    set_manner(*request.direct, peer, request.flags);

    Fragment remote[kMaxIov];
    size_t count = 0;
    for (const wire::Target& target : request.targets) {
        if (target.length > 0) remote[count++] = fragment_of(target);
    }
    ++peer.endpoint.counts.one_sided_ops;
    start_transfer(request, writes ? Transfer::Direction::write : Transfer::Direction::read, {remote, count});
    return true;
}

// Sends a request's opening word and its targets, then `body`, or else its payload.
bool send_request_frame(Operation& request, wire::Type type, uint64_t word, std::optional<Bytes> body) {
    const Bytes targets = std::as_bytes(std::span(request.targets));
    OutgoingFrame frame(*request.peer,
                        sizeof(wire::Write) + targets.size() + (body ? body->size() : request.length));
    if (!frame) return false;
    const uint8_t flags = frame_data_flag(request.flags) | (body ? 0 : wire::kWantsAck);
    frame.put(frame.header(type, flags, request.targets.size()));
    frame.put(word);
    frame.put_bytes(targets);
    if (body) {
        frame.put_bytes(*body);
    } else {
        frame.put_payload(request.buffer, 0, request.length);
    }
    frame.commit({.more = more_follows(request)});
    await(request, type == wire::Type::write  ? Step::await_ack
                   : type == wire::Type::read ? Step::await_source
                                              : Step::await_sink);
    return true;
}

// The target's record of a read or a large write. Its status says whether the key allows it.
Operation& serve(Peer& peer, Role role, const Targets& targets) {
    Engine& engine = peer.endpoint.engine;
    const uint64_t right = role == Role::serve_write ? FI_REMOTE_WRITE : FI_REMOTE_READ;
    Operation& service = take_for_peer(peer, role, targets.length, targets.span());
    service.flags = FI_RMA | right;
    service.status = resolve_for(peer, targets.span(), right, service.buffer);
    engine.serving.push_back(service);
    return service;
}

} // namespace

NewOperation take_remote_access(Peer& peer, Role role, const RemoteAccess& access, size_t length) {
    NewOperation request(peer.endpoint.engine.operations, role, access.flags, access.context, &peer, length);
    request->data = access.data;
    request->targets.assign(access.targets.begin(), access.targets.end());
    return request;
}

wire::Status resolve_for(const Peer& peer, std::span<const wire::Target> targets, uint64_t rights,
                         Buffer& memory) {
    const Endpoint& endpoint = peer.endpoint;
    if (endpoint.lingers) return wire::Status::failed;
    return endpoint.engine.regions.resolve(targets, rights, endpoint.gate.key(), memory);
}

bool start_rma_express(Peer& peer, const void* memory, const wire::Target& target, uint64_t flags,
                       void* context) {
    Endpoint& endpoint = peer.endpoint;
    const size_t length = target.length;
    if (!may_go_one_sided(peer, length, flags) || !has_adapter_key(target) || length > kMaxBouncedTransfer ||
        (flags & FI_FENCE) || peer.express_limit == 0 || peer.session.rma_launched >= endpoint.queue_size) {
        return false;
    }
    const bool writes = flags & FI_WRITE;
    Operations& operations = endpoint.engine.operations;
    operations.reserve_direct();
    NewOperation started(operations, writes ? Role::write : Role::read, flags, context, &peer, length);
    started->buffer.assign(memory, length);
    if (flags & FI_INJECT) started->keep_own_copy();
    Operation& request = started.release();
    request.launched = true;
    request.step = Step::await_transfer;
    peer.waiting.push_back(request);
    ++peer.unfinished;
    ++peer.session.rma_launched;
    ++endpoint.counts.one_sided_ops;

    Direct& direct = operations.attach_direct(request);
    direct.direction = writes ? Transfer::Direction::write : Transfer::Direction::read;
    direct.bounced = true;
    direct.local_count = direct.remote_count = 1;
    direct.local[0] = {reinterpret_cast<uintptr_t>(request.buffer.front().start), length, 0};
    direct.remote[0] = fragment_of(target);
    set_manner(direct, peer, flags);
    peer.connection->start(direct);
    return true;
}

bool post_rma(Peer& addressed, const Buffer& memory, const RemoteAccess& access) {
    Peer* peer = admit(addressed, false, 0);
    if (!peer) return false;
    NewOperation request =
        take_remote_access(*peer, access.flags & FI_WRITE ? Role::write : Role::read, access, memory.size());
    request->buffer = memory;
    if (request->role == Role::write && (access.flags & FI_INJECT)) request->keep_own_copy();
    submit(request.release());
    return true;
}

bool send_rma(Operation& request) noexcept {
    using wire::Type;
    if (!request.offered && may_go_one_sided(request) && start_one_sided(request)) return true;
    if (request.role == Role::read)
        return send_request_frame(request, Type::read, uint64_t(request.cookie()), Bytes{});

    const size_t overhead = sizeof(wire::Write) + request.targets.size() * sizeof(wire::Target);
    if (overhead + request.length <= request.peer->connection->traits.max_frame) {
        return send_request_frame(request, Type::write, request.data, std::nullopt);
    }
    return send_request_frame(request, Type::write_offer, request.data, prepare_offer(request).bytes());
}

void on_write(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto data = frame.take<uint64_t>();
    const Targets targets = Targets::read(frame, header.detail);
    if (targets.length != frame.rest().size()) violation("a write's payload is not as long as its targets");

    const Regions& regions = peer.endpoint.engine.regions;
    peer.endpoint.engine.operations.reserve(); // for report_served()
    Buffer memory;
    const wire::Status status = resolve_for(peer, targets.span(), FI_REMOTE_WRITE, memory);
    if (status != wire::Status::ok) return refuse(peer, status);
    memory.store(0, frame.rest());
    peer.endpoint.counts.copied_bytes += targets.length;
    regions.count_write(targets.span());
    report_served(peer, FI_RMA | FI_REMOTE_WRITE | data_flag(header.flags), data, targets.length);
    acknowledge(peer);
}

void on_write_offer(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto data = frame.take<uint64_t>();
    const Targets targets = Targets::read(frame, header.detail);
    const Exposure offer = Exposure::read(frame);
    if (offer.length != targets.length) violation("a write's offer is not as long as its targets");

    Operation& sink = serve(peer, Role::serve_write, targets);
    sink.flags |= data_flag(header.flags);
    sink.data = data;
    if (peer.endpoint.connected_type && (sink.flags & FI_REMOTE_CQ_DATA))
        peer.endpoint.receive_order.push_back(sink);
    accept_offer(sink, offer);
}

void on_read(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto cookie = frame.take<wire::Cookie>();
    const Targets targets = Targets::read(frame, header.detail);
    if (!frame.rest().empty()) violation("a read has bytes after its targets");

    Operation& source = serve(peer, Role::serve_read, targets);
    source.remote_cookie = cookie;
    const bool large = targets.length > peer.session.eager_limit && goes_directly(peer, targets.length);
    reply(source, large ? Step::send_read_offer : Step::send_data);
}

bool revoke(Engine& engine, const Region& region, bool by_force) noexcept {
    Peer* still_copying = nullptr;
    for (Operation& service : engine.serving) {
        const auto in_region = [&](const wire::Target& target) {
            return engine.regions.find(target.key) == &region;
        };
        if (std::none_of(service.targets.begin(), service.targets.end(), in_region)) continue;
        const bool peer_may_be_reading = service.step == Step::await_sink && service.direct;
        if (service.step == Step::await_transfer || peer_may_be_reading) {
            still_copying = service.peer;
        } else {
            service.status = wire::Status::bad_key;
        }
    }
    if (!still_copying || !by_force) return !still_copying;
    lose(*still_copying, FI_ECONNABORTED,
         "a memory region was closed while the peer's transfer with it was stuck");
    return revoke(engine, region, true);
}

} // namespace ibx
