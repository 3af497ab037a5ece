#include "protocol/rendezvous.h"

namespace ibx {
namespace {

using Direction = Transfer::Direction;

std::span<const Fragment> exposed(const Operation& operation) {
    if (!operation.direct) return {};
    return {operation.direct->local, operation.direct->local_count};
}

Operation& waiting_operation(Peer& peer, FrameReader& frame, Step step) {
    Operation* operation = peer.endpoint.engine.operations.find(frame.take<wire::Cookie>());
    if (!operation || operation->step != step || operation->peer != &peer) violation("a cookie is stale");
    return *operation;
}

// Reports the sink at once, and tells the source when there is room.
void end_sink(Operation& sink, int error = 0, std::string_view reason = {}) {
    if (sink.remote_cookie == wire::Cookie::none) return finish(sink, error, reason);
    List<Operation>::remove(sink);
    conclude(sink, error, reason);
    reply(sink, Step::send_sink_done);
}

void ask_for_frames(Operation& sink) {
    sink.peer->endpoint.engine.operations.drop_direct(sink);
    reply(sink, Step::send_grant);
}

// After its data, a source waits for the sink's word, unless it was asked for the data outright.
void end_source(Operation& source) { source.offered ? await(source, Step::await_sink) : finish(source); }

bool send_reference(Operation& operation, wire::Type type, Bytes body = {}) {
    OutgoingFrame frame(*operation.peer, sizeof(wire::Reference) + body.size());
    if (!frame) return false;
    const bool has_status = type == wire::Type::source_done || type == wire::Type::sink_done;
    frame.put(wire::Reference{frame.header(type, 0, has_status ? uint16_t(operation.status) : 0),
                              operation.remote_cookie});
    frame.put_bytes(body);
    frame.commit();
    return true;
}

bool send_source_done(Operation& source) {
    if (!send_reference(source, wire::Type::source_done)) return false;
    end_source(source);
    return true;
}

bool send_data(Operation& source) {
    if (source.status != wire::Status::ok) return send_source_done(source);
    Peer& peer = *source.peer;
    const size_t most = peer.connection->traits.stream_frame - sizeof(wire::Reference);
    do {
        const size_t size = std::min(source.length - source.moved, most);
        OutgoingFrame frame(peer, sizeof(wire::Reference) + size);
        if (!frame) return false;
        frame.put(wire::Reference{frame.header(wire::Type::data), source.remote_cookie});
        frame.put_payload(source.buffer, std::exchange(source.moved, source.moved + size), size);
        frame.commit();
        peer.endpoint.counts.copied_bytes += size;
    } while (source.moved < source.length);
    end_source(source);
    return true;
}

bool send_read_offer(Operation& source) {
    if (source.status != wire::Status::ok) {
        source.offered = false; // its region closed before the offer could go
        return send_source_done(source);
    }
    if (!send_reference(source, wire::Type::read_offer, prepare_offer(source).bytes())) return false;
    await(source, Step::await_sink);
    return true;
}

bool send_grant(Operation& sink) {
    const EncodedExposure exposure(sink.cookie(), sink.wanted(), exposed(sink));
    if (!send_reference(sink, wire::Type::grant, exposure.bytes())) return false;
    await(sink, Step::await_source);
    return true;
}

bool send_sink_done(Operation& answer) {
    if (!send_reference(answer, wire::Type::sink_done)) return false;
    finish(answer);
    return true;
}

std::optional<uint32_t> key_for(Engine& engine, const Buffer::Part& part, Access access, bool for_peer,
                                RegistrationCache::Lease& lease) {
    std::optional<AdapterKeys> keys = engine.regions.keys_for(part, access);
    if (!keys) {
        lease = engine.cache()->acquire(part.start, part.size, access);
        if (!lease) return std::nullopt;
        keys = lease.keys();
    }
    return for_peer ? keys->remote : keys->local;
}

// After a transfer that failed, or that is part of a rendezvous.
[[gnu::noinline]] void carry_on(Operation& operation, int error) {
    if (!error) operation.peer->endpoint.counts.direct_bytes += operation.wanted();
    const char* const reason = error == FI_EACCES
                                   ? "the peer's adapter refused the key, the range or the access"
                                   : "the link could not move the data";
    if (operation.remote_cookie == wire::Cookie::none) return finish(operation, error, reason); // one-sided

    if (error == FI_EOPNOTSUPP) {
        return operation.is_source() ? reply(operation, Step::send_data) : ask_for_frames(operation);
    }
    if (error) operation.status = wire::Status::failed;
    operation.is_source() ? reply(operation, Step::send_source_done) : end_sink(operation, error, reason);
}

} // namespace

bool expose(Operation& operation, size_t length, std::optional<Access> access) noexcept try {
    Engine& engine = operation.peer->endpoint.engine;
    engine.operations.drop_direct(operation);
    Direct& direct = engine.operations.attach_direct(operation);
    direct.local_count = 0;
    direct.bounced = !access;
    direct.visible = direct.quiet = direct.more = false;

    const bool needs_keys = access && operation.peer->connection->traits.kind == LinkKind::verbs;
    const bool for_peer =
        access && (allows(*access, Access::remote_read) || allows(*access, Access::remote_write));
    for (Buffer::Part part : operation.buffer.parts()) {
        if (length == 0) break;
        part.size = std::min(part.size, length);
        length -= part.size;
        const auto key =
            needs_keys ? key_for(engine, part, *access, for_peer, direct.leases[direct.local_count]) : 0;
        if (!key) {
            engine.operations.drop_direct(operation);
            return false;
        }
        direct.local[direct.local_count++] = {reinterpret_cast<uintptr_t>(part.start), part.size, *key};
    }
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

void start_transfer(Operation& operation, Direction direction, std::span<const Fragment> remote) noexcept {
    Peer& peer = *operation.peer;
    Direct& direct = *operation.direct;
    direct.direction = direction;
    direct.remote_count = select_range(remote, 0, operation.wanted(), direct.remote).size();
    await(operation, Step::await_transfer);
    peer.connection->start(direct);
    if (!peer.connection->traits.checks_keys) peer.endpoint.engine.copy_soon(peer);
}

bool goes_directly(const Peer& peer, size_t length) {
    return peer.connection->traits.has_descriptors && length >= peer.session.direct_limit;
}

EncodedExposure prepare_offer(Operation& source) noexcept {
    if (!source.offered && goes_directly(*source.peer, source.length)) {
        expose(source, source.length, Access::remote_read);
    }
    source.offered = source.awaits_grant = true;
    return {source.cookie(), source.length, exposed(source)};
}

void accept_offer(Operation& sink, const Exposure& offer) noexcept {
    sink.remote_cookie = offer.cookie;
    const size_t wanted = sink.wanted();
    if (wanted == 0 || sink.status != wire::Status::ok) return end_sink(sink);

    const Peer& peer = *sink.peer;
    const ConnectionTraits& link = peer.connection->traits;
    if (goes_directly(peer, wanted)) {
        // A region is never granted, because closing it could not take the grant back.
        const bool lets_source_write = peer.endpoint.engine.settings.rendezvous == RendezvousMode::write &&
                                       link.can_write && sink.role != Role::serve_write;
        if (lets_source_write) {
            expose(sink, wanted, Access::local_write | Access::remote_write);
        } else if (link.can_read && offer.fragment_count > 0 && expose(sink, wanted, Access::local_write)) {
            return start_transfer(sink, Direction::read, {offer.fragments, offer.fragment_count});
        }
    }
    reply(sink, Step::send_grant);
}

bool send_bulk_reply(Operation& operation) noexcept {
    switch (operation.step) {
        case Step::send_read_offer:
            return send_read_offer(operation);
        case Step::send_grant:
            return send_grant(operation);
        case Step::send_data:
            return send_data(operation);
        case Step::send_source_done:
            return send_source_done(operation);
        default:
            return send_sink_done(operation);
    }
}

void on_read_offer(Peer& peer, FrameReader frame) {
    Operation& read = waiting_operation(peer, frame, Step::await_source);
    const Exposure offer = Exposure::read(frame);
    if (read.role != Role::read || read.remote_cookie != wire::Cookie::none || read.moved > 0 ||
        offer.length != read.length) {
        violation("an offer does not answer its read");
    }
    accept_offer(read, offer);
}

void on_grant(Peer& peer, FrameReader frame) {
    Operation& source = waiting_operation(peer, frame, Step::await_sink);
    const Exposure sink = Exposure::read(frame);
    if (sink.length == 0 || sink.length > source.buffer.size())
        violation("a grant does not answer its offer");
    if (!std::exchange(source.awaits_grant, false)) violation("an offer was granted twice");
    source.remote_cookie = sink.cookie;
    source.length = sink.length;
    source.moved = 0;
    if (sink.fragment_count > 0 && peer.connection->traits.can_write && source.status == wire::Status::ok &&
        expose(source, sink.length, Access::none)) {
        return start_transfer(source, Direction::write, {sink.fragments, sink.fragment_count});
    }
    reply(source, Step::send_data);
}

void on_data(Peer& peer, FrameReader frame) {
    Operation& sink = waiting_operation(peer, frame, Step::await_source);
    const Bytes payload = frame.rest();
    if (payload.size() > sink.wanted() - sink.moved) violation("more data came than was granted");
    if (sink.status == wire::Status::ok) sink.buffer.store(sink.moved, payload);
    sink.moved += payload.size();
    peer.endpoint.counts.copied_bytes += payload.size();
    if (sink.moved == sink.wanted()) end_sink(sink);
}

void on_source_done(Peer& peer, const wire::Header& header, FrameReader frame) {
    Operation& sink = waiting_operation(peer, frame, Step::await_source);
    const wire::Status status = read_status(header);
    if (status != wire::Status::ok) {
        sink.status = status;
    } else if (sink.direct) {
        peer.endpoint.counts.direct_bytes += sink.wanted();
    } else {
        violation("a source claims a write that was not granted");
    }
    end_sink(sink);
}

void on_sink_done(Peer& peer, const wire::Header& header, FrameReader frame) {
    Operation& source = waiting_operation(peer, frame, Step::await_sink);
    if (const wire::Status status = read_status(header); status != wire::Status::ok) source.status = status;
    if (source.awaits_grant && source.direct && source.status == wire::Status::ok)
        peer.endpoint.counts.direct_bytes += source.length;
    finish(source);
}

void on_transferred(Transfer& transfer) noexcept {
    Operation& operation = *static_cast<Direct&>(transfer).operation;
    const bool one_sided = operation.remote_cookie == wire::Cookie::none;
    if (!one_sided || transfer.error != 0) return carry_on(operation, transfer.error);
    operation.peer->endpoint.counts.direct_bytes += operation.length;
    finish_request(operation);
}

} // namespace ibx
