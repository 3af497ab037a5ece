#include "protocol/rma.h"

#include "protocol/gpu.h"
#include "protocol/keys.h"
#include "protocol/rendezvous.h"
#include "session/loss.h"
#include "session/rma/ordering.h"

namespace ibx {
namespace {

bool may_go_one_sided(const Peer& peer, size_t length, uint64_t flags) {
    return peer.session.flow.one_sided && length > 0 && !(flags & FI_REMOTE_CQ_DATA);
}

Fragment fragment_of(const Target& target) {
    return {target.address, target.length, uint32_t(target.key), uint32_t(target.key >> 32)};
}

Target target_of(const Fragment& fragment) {
    return {fragment.address, fragment.length, uint64_t{fragment.serial} << 32 | fragment.key};
}

bool send_instead_of_transfer(Operation& request);

// Tells the link when the request counts as done, and how soon anybody wants to know.
[[gnu::always_inline]] inline void set_completion(ZeroCopy& copy, const Peer& peer, uint64_t flags) {
    const bool writes = flags & FI_WRITE;
    const bool completes_early = peer.session.connection->traits.confirmation == Confirmation::never;
    const bool awaited = (flags & FI_COMPLETION) || peer.table.reporter.counters.write;
    copy.visible = writes && (flags & (FI_DELIVERY_COMPLETE | (completes_early ? FI_TRANSMIT_COMPLETE : 0)));
    copy.quiet =
        writes && copy.bounced && !awaited && peer.session.flow.rma_launched < peer.table.queue_size / 2;
    copy.more = flags & FI_MORE;
    copy.once = writes;
    copy.operation->resume = send_instead_of_transfer;
}

// Frames would need the target's software, so memory that is not worth registering goes through a bounce
// buffer.
bool prepare_local_side(Operation& request) {
    const size_t length = request.length;
    const Access access = request.role == Role::write ? Access::none : Access::local_write;
    if (request.buffer.on_gpu()) return prepare_zero_copy(request, length, access, IfUncached::pin);
    if (length <= kMaxBouncedTransfer)
        return prepare_zero_copy(request, length, std::nullopt, IfUncached::pin);
    const IfUncached choice = if_uncached(*request.peer, length);
    if (prepare_zero_copy(request, length, access, choice)) return true;
    return choice == IfUncached::decline &&
           (prepare_bounce_buffer(request) || prepare_zero_copy(request, length, access, IfUncached::pin));
}

bool start_one_sided(Operation& request) {
    Peer& peer = *request.peer;
    if (!has_adapter_keys(request) || (request.flags & FI_REMOTE_CQ_DATA)) return false;
    const bool writes = request.role == Role::write;
    if (!prepare_local_side(request)) return false;
    set_completion(*request.zero_copy, peer, request.flags);

    Fragment remote[kMaxIov];
    size_t count = 0;
    for (const Target& target : request.targets) {
        if (target.length > 0) remote[count++] = fragment_of(target);
    }
    ++peer.table.counts.one_sided_ops;
    start_transfer(request, writes ? Transfer::Direction::write : Transfer::Direction::read, {remote, count});
    return true;
}

bool target_awaits_report(Operation& request) {
    return request.as_rma().is_counted || (request.flags & FI_REMOTE_CQ_DATA);
}

wire::RmaDone report_of(Operation& request) {
    const wire::Header header{wire::Type::rma_done, frame_data_flag(request.flags),
                              request.role == Role::read};
    return {header, request.data, request.length, request.targets.front().key, request.as_rma().region, 1};
}

// These would be served without their terms, so a write still completes only when the target can see it.
bool start_tentatively(Operation& request) {
    const std::optional<wire::Key> terms = tentative_terms(request);
    if (!terms || !prepare_local_side(request)) return false;
    Peer& peer = *request.peer;
    Connection& connection = *peer.session.connection;
    const bool writes = request.role == Role::write;
    const uint16_t counted = writes ? wire::Key::kCountsWrites : wire::Key::kCountsReads;
    const RmaState& state =
        request.as_rma() = {terms->iova - terms->base, terms->region, (terms->header.detail & counted) != 0};

    ZeroCopy& copy = *request.zero_copy;
    set_completion(copy, peer, request.flags | FI_DELIVERY_COMPLETE);
    copy.tentative = true;
    copy.quiet = false;
    copy.trailer = Transfer::Trailer::none;
    copy.direction = writes ? Transfer::Direction::write : Transfer::Direction::read;
    copy.remote_count = 0;
    for (const Target& target : request.targets) {
        if (target.length == 0) continue;
        copy.remote[copy.remote_count++] = {target.address + state.shift, target.length, terms->adapter_key,
                                            terms->serial};
    }
    const bool has_trailer = writes && target_awaits_report(request) && connection.takes_trailer(copy);
    copy.more |= has_trailer;

    ++peer.table.counts.one_sided_ops;
    peer.session.await(request, Step::await_transfer);
    connection.start(copy);
    if (has_trailer && peer.session.send(report_of(request), {more_follows(request)}))
        connection.mark_trailer(copy);
    return true;
}

bool send_report(Operation& request) {
    if (!request.peer->session.send(report_of(request))) return false;
    finish(request);
    return true;
}

// For one that had no trailer. A count need not wait for room, so a stopped target holds nothing up.
void report_to_target(Operation& request) {
    Peer& peer = *request.peer;
    peer.table.operations.drop_zero_copy(request);
    if ((request.flags & FI_REMOTE_CQ_DATA) || !peer.session.flow.keys->owe_count(report_of(request)))
        return reply(request, send_report);
    flush_soon(peer);
    finish(request);
}

// Sends a request's header, its one word, its targets and `body`. It then waits for `next`.
bool send_rma_frame(Operation& request, wire::Type type, uint64_t word, const auto& body, Step next) {
    Session& session = request.peer->session;
    const uint8_t flags = frame_data_flag(request.flags) | (next == Step::await_ack ? wire::kWantsAck : 0);
    const wire::Header header{type, flags, uint16_t(request.targets.size())};
    if (!session.send(header, {more_follows(request)}, word, std::as_bytes(std::span(request.targets)), body))
        return false;
    session.await(request, next);
    return true;
}

bool send_served_rma(Operation& request) {
    using wire::Type;
    if (request.role == Role::read)
        return send_rma_frame(request, Type::read, uint64_t(request.cookie()), Bytes{}, Step::await_source);
    if (!fits_a_frame(request))
        return send_rma_frame(request, Type::write_rts, request.data, prepare_rts(request).bytes(),
                              Step::await_sink);
    return send_rma_frame(request, Type::write, request.data, BufferRange{request.buffer, 0, request.length},
                          Step::await_ack);
}

bool ask_and_send_served_rma(Operation& request) {
    if (learns_keys(*request.peer)) ask_for_key(request);
    return send_served_rma(request);
}

// A close or an exit may give up the request's memory while it waits for room.
bool serve_after_all(Operation& request) {
    if (request.status == wire::Status::ok) return ask_and_send_served_rma(request);
    finish(request);
    return true;
}

// Once a request has been given to frames it keeps to them, as others may have been let follow it.
[[gnu::noinline]] bool send_rma_through_adapter(Operation& request) {
    if (start_one_sided(request) || start_tentatively(request)) return true;
    Pipeline& pipeline = request.peer->session.flow.pipeline;
    if (pipeline >= Pipeline::one_sided_writes) pipeline = Pipeline::closed;
    request.resume = ask_and_send_served_rma;
    return ask_and_send_served_rma(request);
}

bool send_rma(Operation& request) {
    if (request.peer->session.connection->traits.checks_keys) return send_rma_through_adapter(request);
    return send_served_rma(request);
}

bool send_rma_from_gpu(Operation& request) {
    const bool is_short_write = request.role == Role::write && request.length <= kMaxShortOnGpu;
    if (is_short_write && !move_to_host(request)) return true;
    request.resume = send_rma;
    return send_rma(request);
}

// The memory of a transfer's local fragments, each of which lies in a part of `whole` or in a bounce buffer.
Buffer memory_of(const ZeroCopy& copy, const Buffer& whole) {
    Buffer memory;
    for (const Fragment& fragment : std::span(copy.local, copy.local_count)) {
        const auto offset_in = [&](const Buffer::Part& part) {
            return fragment.address - reinterpret_cast<uintptr_t>(part.start);
        };
        const auto holds_it = [&](const Buffer::Part& part) { return offset_in(part) < part.size; };
        const auto part =
            whole.on_gpu() ? std::ranges::find_if(whole.parts(), holds_it) : whole.parts().end();
        if (part == whole.parts().end()) {
            memory.append(reinterpret_cast<void*>(fragment.address), fragment.length, nullptr);
        } else {
            memory.append_from(whole, *part, offset_in(*part), fragment.length);
        }
    }
    return memory;
}

// The rail that is left has no room to register the memory, so the target's software serves the request.
bool send_instead_of_transfer(Operation& request) try {
    const ZeroCopy& copy = *request.zero_copy;
    request.peer->session.flow.pipeline = Pipeline::closed;
    const auto name_for_target = [&, key = copy.tentative ? request.targets.front().key
                                                          : 0](const Fragment& part) {
        return copy.tentative ? Target{part.address - request.as_rma().shift, part.length, key}
                              : target_of(part);
    };
    request.targets.resize(copy.remote_count);
    std::transform(copy.remote, copy.remote + copy.remote_count, request.targets.begin(), name_for_target);
    if (request.role == Role::write) { // only what has not landed; a read starts again
        request.buffer = memory_of(copy, request.buffer);
        request.length = request.buffer.size();
        if (bounce_buffer_of(copy)) request.keep_own_copy();
    }
    request.peer->table.operations.drop_zero_copy(request);
    request.data = 0;
    request.resume = send_served_rma;
    return send_served_rma(request);
} catch (const std::bad_alloc&) {
    finish(request, FI_ENOMEM, "out of memory");
    return true;
}

// Whether the target's software serves all of a request whose tentative transfer has failed so. A large write
// may start again until it has ended, as its rendezvous would. CQ data must come with the whole length.
bool starts_again(const Operation& request, int error) {
    if (error == FI_ECONNABORTED) return !fits_a_frame(request);
    return error == FI_EACCES || (error == FI_EOPNOTSUPP && (request.flags & FI_REMOTE_CQ_DATA));
}

// The target's record of a read or a large write. Its status says whether the key allows it.
Operation& serve(Peer& peer, Role role, const Targets& targets) {
    const uint64_t right = role == Role::serve_write ? FI_REMOTE_WRITE : FI_REMOTE_READ;
    Operation& service = take_for_peer(peer, role, targets.length, targets.span());
    service.flags = FI_RMA | right;
    service.status = resolve_for(peer, targets.span(), right, service.buffer);
    peer.table.operations.serving.push_back(service);
    return service;
}

} // namespace

bool start_small_rma(Peer& peer, const void* memory, const Target& target, uint64_t flags, void* context) {
    Session& session = peer.session;
    PeerTable& table = peer.table;
    const size_t length = target.length;
    if (!may_go_one_sided(peer, length, flags) || !has_adapter_key(target) || length > kMaxBouncedTransfer ||
        (flags & FI_FENCE) || session.express_limit == 0 || session.flow.rma_launched >= table.queue_size) {
        return false;
    }
    const bool writes = flags & FI_WRITE;
    Operations& operations = table.operations;
    operations.reserve_zero_copy();
    NewOperation started = new_operation(peer, writes ? Role::write : Role::read, flags, context, length);
    started->buffer.assign(memory, length);
    if (flags & FI_INJECT) started->keep_own_copy();

    Operation& request = *started.release();
    session.track(request);
    session.launch(request);
    session.await(request, Step::await_transfer);
    ++table.counts.one_sided_ops;

    ZeroCopy& copy = operations.attach_zero_copy(request);
    copy.direction = writes ? Transfer::Direction::write : Transfer::Direction::read;
    copy.bounced = true;
    copy.local_count = copy.remote_count = 1;
    copy.local[0] = {reinterpret_cast<uintptr_t>(request.buffer.front().start), length, 0};
    copy.remote[0] = fragment_of(target);
    set_completion(copy, peer, flags);
    session.connection->start(copy);
    return true;
}

void post_rma(Peer& peer, const Buffer& memory, const RemoteAccess& access) {
    NewOperation request =
        new_remote_access(peer, access.flags & FI_WRITE ? Role::write : Role::read, access, memory.size());
    request->buffer = memory;
    if (request->role == Role::write && (access.flags & FI_INJECT)) request->keep_own_copy();
    submit(*request.release(), memory.on_gpu() ? send_rma_from_gpu : send_rma);
}

[[gnu::noinline]] void on_tentative_transfer(Transfer& transfer) noexcept {
    const auto& copy = static_cast<ZeroCopy&>(transfer);
    Operation& request = *copy.operation;
    Peer& peer = *request.peer;
    Flow& flow = peer.session.flow;
    if (copy.error == FI_EACCES && flow.keys)
        flow.keys->note_refusal(request.targets.front().key, copy.remote[0].serial);
    if (starts_again(request, copy.error)) {
        flow.pipeline = Pipeline::closed;
        peer.table.operations.drop_zero_copy(request);
        return reply(request, serve_after_all);
    }
    if (copy.error || !target_awaits_report(request) || copy.trailer != Transfer::Trailer::none)
        return on_transferred(transfer);

    land_transfer(request);
    report_to_target(request);
}

void on_write(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto data = frame.take<uint64_t>();
    const Targets targets = Targets::read(frame, header.detail);
    if (targets.length != frame.rest().size()) violation("a write's payload is not as long as its targets");

    PeerTable& table = peer.table;
    table.operations.reserve(); // for report_served()
    Buffer memory;
    const wire::Status status = resolve_for(peer, targets.span(), FI_REMOTE_WRITE, memory);
    if (status != wire::Status::ok) return refuse(peer, status);
    if (!memory.on_gpu()) [[likely]] {
        peer.session.take(memory, 0, frame.rest(), targets.length);
    } else if (!write_to_gpu(peer, memory, frame.rest())) {
        return refuse(peer, wire::Status::failed);
    }
    table.counts.copied_bytes += targets.length;
    count_write(table.regions, targets.span());
    report_served(peer, FI_RMA | FI_REMOTE_WRITE | data_flag(header.flags), data, targets.length);
    acknowledge(peer);
}

void on_write_rts(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto data = frame.take<uint64_t>();
    const Targets targets = Targets::read(frame, header.detail);
    const RemoteBuffer source = RemoteBuffer::read(frame);
    if (source.length != targets.length) violation("a write's offer is not as long as its targets");

    Operation& sink = serve(peer, Role::serve_write, targets);
    sink.flags |= data_flag(header.flags);
    sink.data = data;
    if (peer.table.is_msg && (sink.flags & FI_REMOTE_CQ_DATA))
        peer.table.reporter.receive_order.push_back(sink);
    answer_rts(sink, source);
}

void on_read(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto cookie = frame.take<wire::Cookie>();
    const Targets targets = Targets::read(frame, header.detail);
    if (!frame.rest().empty()) violation("a read has bytes after its targets");

    Operation& source = serve(peer, Role::serve_read, targets);
    source.remote_cookie = cookie;
    if (answers_with_rts(source)) return reply(source, send_read_rts);
    reply(source, send_data);
}

bool revoke(Operations& operations, const Region& region, bool by_force) noexcept {
    Peer* still_copying = nullptr;
    for (Operation& service : operations.serving) {
        const auto in_region = [&](const Target& target) {
            return service.peer->table.regions.find(target.key) == &region;
        };
        if (std::ranges::none_of(service.targets, in_region)) continue;
        const bool peer_may_be_reading = service.step == Step::await_sink && service.zero_copy;
        if (service.step == Step::await_transfer || peer_may_be_reading) {
            still_copying = service.peer;
        } else {
            service.give_up_memory(wire::Status::bad_key);
        }
    }
    if (!still_copying || !by_force) return !still_copying;
    lose(*still_copying, FI_ECONNABORTED,
         "a memory region was closed while the peer's transfer with it was stuck");
    return revoke(operations, region, true);
}

NewOperation new_remote_access(Peer& peer, Role role, const RemoteAccess& access, size_t length) {
    NewOperation request = new_operation(peer, role, access.flags, access.context, length);
    request->data = access.data;
    request->targets.assign(access.targets.begin(), access.targets.end());
    return request;
}

wire::Status resolve_for(const Peer& peer, std::span<const Target> targets, uint64_t rights, Buffer& memory) {
    if (peer.table.lingers) return wire::Status::failed;
    return wire::Status(peer.table.regions.resolve(targets, rights, peer.table.gate.key(), memory));
}

} // namespace ibx
