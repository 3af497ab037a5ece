#include "link/verbs/connection.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <bit>

#include "link/verbs/relaying.h"

namespace ibx::verbs {
namespace {

constexpr size_t kHelloSize = kFrameHeaderSize + Scratch::kWireSize;

} // namespace

// Sending

std::byte* VerbsConnection::reserve(size_t size) noexcept {
    size += kFrameHeaderSize;
    if (!takes_lone_frame(size)) return reserve_otherwise(size);
    std::byte* frame = sends_.begin_lone_frame(size);
    FrameHeader{FrameType::data, credits_.send_data()}.store(frame);
    return frame + kFrameHeaderSize;
}

[[gnu::noinline]] std::byte* VerbsConnection::reserve_otherwise(size_t size) noexcept {
    take_doorbell();
    if (std::byte* frame = takes_frame() ? add_frame(size) : nullptr) {
        frame_in_chain_ = true;
        FrameHeader{FrameType::data, credits_.send_data()}.store(frame);
        return frame + kFrameHeaderSize;
    }
    link_.counts.credit_waits += !credits_.can_send();
    blocked_ = true;
    ring_or_hold(false);
    return nullptr;
}

std::byte* VerbsConnection::add_frame(size_t size) noexcept {
    if (!find_room(1)) return nullptr;
    std::byte* frame = sends_.add_frame(size);
    if (!frame) starve(link_.counts.buffer_waits);
    return frame;
}

void VerbsConnection::commit(FrameFlags flags) noexcept {
    if (flags.more || flags.confirm || frame_in_chain_) return commit_otherwise(flags);
    if (const int error = sends_.post_lone_frame(queue_pair_)) on_refused_post(error);
}

[[gnu::noinline]] void VerbsConnection::commit_otherwise(FrameFlags flags) noexcept {
    if (!std::exchange(frame_in_chain_, false)) sends_.chain_lone_frame();
    if (flags.confirm) sends_.confirm();
    ring_or_hold(flags.more);
}

bool VerbsConnection::send(ShortFrame& frame) noexcept {
    if (!takes_lone_frame(kFrameHeaderSize + frame.size)) [[unlikely]]
        return send_otherwise(frame);
    make_lone(frame);
    if (const int error = sends_.post_lone_frame(queue_pair_)) on_refused_post(error);
    return true;
}

[[gnu::noinline]] bool VerbsConnection::send_otherwise(ShortFrame& frame) noexcept {
    if (!sends_.takes_signalled_lone_frame(kFrameHeaderSize + frame.size) || !may_ring_alone())
        return Connection::send(frame);
    make_lone(frame);
    if (const int error = sends_.post_signalled_lone_frame(queue_pair_)) on_refused_post(error);
    return true;
}

void VerbsConnection::make_lone(ShortFrame& frame) noexcept {
    static_assert(sizeof frame.headroom == kFrameHeaderSize);
    auto* start = reinterpret_cast<std::byte*>(&frame);
    sends_.set_lone_frame(start, kFrameHeaderSize + frame.size);
    FrameHeader{FrameType::data, credits_.send_data()}.store(start);
}

[[gnu::flatten]] void VerbsConnection::start(Transfer& transfer) noexcept {
    take_doorbell();
    const bool at_once = sending_ && !transfers_.has_waiting();
    if (at_once && transfers_.add_if_tiny(transfer)) {
        if (transfer.quiet) watch_for_lag();
        return ring_or_hold(transfer.more);
    }
    transfers_.push(transfer);
    if (at_once) add_transfers();
    sends_.allow_lone_frames(false);
    ring_or_hold(transfer.more && !transfers_.has_waiting());
}

void VerbsConnection::watch_for_lag() noexcept {
    if (!Hook<Lagging>::linked()) link_.agenda.lagging.push_back(*this);
}

[[gnu::noinline]] void VerbsConnection::add_transfers() noexcept {
    using enum TransferQueue::Outcome;
    while (transfers_.has_waiting()) {
        const TransferQueue::Outcome outcome = transfers_.add_next();
        if (outcome == no_buffer) starve(link_.counts.buffer_waits);
        if (outcome == no_room) await_room(transfers_.room_for_next());
        if (outcome != added) return;
        watch_for_lag();
    }
}

// An unsignalled tail may hold the slots that a long chain needs.
void VerbsConnection::await_room(unsigned count) noexcept {
    find_room(count);
    if (sends_.has_slots(count) || sends_.awaits_completion()) return;
    if (!link_.send_path.chain_is_empty()) return sends_.signal_doorbell();
    if (find_room(1)) sends_.add_probe();
}

// A connection that lacks slots is attended at its next completion.
bool VerbsConnection::find_room(unsigned count) noexcept {
    if (sends_.has_room(count)) return true;
    if (sends_.has_slots(count)) {
        starve(link_.counts.budget_waits);
    } else {
        ++link_.counts.slot_waits;
    }
    return false;
}

void VerbsConnection::starve(uint64_t& count) noexcept {
    ++count;
    link_.send_path.replenished = false;
    if (!Hook<Waiting>::linked()) link_.agenda.starved.push_back(*this);
}

void VerbsConnection::take_doorbell() noexcept {
    VerbsConnection* holder = link_.agenda.doorbell_holder;
    if (holder && holder != this) [[unlikely]]
        holder->ring();
}

// The chain is this connection's, or empty.
void VerbsConnection::ring_or_hold(bool more) noexcept {
    const SendPath& path = link_.send_path;
    if (path.chain_is_empty()) return;
    if (!more || path.chain_is_long()) return ring();
    link_.agenda.doorbell_holder = this;
    link_.agenda.before_poll = true;
}

void VerbsConnection::ring() noexcept {
    link_.agenda.doorbell_holder = nullptr;
    if (const int error = sends_.ring(queue_pair_)) return on_refused_post(error);
    sends_.allow_lone_frames(sending_ && !transfers_.has_waiting());
}

// A chain that fails midway has lost its signalled tail, so the connection cannot go on.
[[gnu::cold, gnu::noinline]] void VerbsConnection::on_refused_post(int error) noexcept {
    go_down(FI_EIO, "the adapter refused a work request: ", std::strerror(std::abs(error)));
}

bool VerbsConnection::has_waiting() const {
    return hello_due_ || probe_due_ || paused_ || credits_.noop_due() || transfers_.has_waiting() ||
           sends_.owes_read();
}

// Decides what goes next. The link's own frames come first, since they spend no credit and the peer may
// be waiting for them. Frames from above come last, so that none passes a write.
[[gnu::noinline]] void VerbsConnection::send_waiting() noexcept {
    take_doorbell();
    if (paused_ && !sends_.awaits_completion()) {
        paused_ = false;
        sending_ = true;
    }
    if (hello_due_ || (sending_ && credits_.noop_due())) add_link_frame();
    if (sending_ && transfers_.has_waiting()) add_transfers();
    if (sends_.owes_read() || probe_due_) {
        probe_due_ = !find_room(1);
        if (!probe_due_) sends_.add_probe();
        link_.counts.probes += !probe_due_;
    }
    ring_or_hold(false);
}

void VerbsConnection::add_link_frame() noexcept {
    std::byte* frame = add_frame(hello_due_ ? kHelloSize : kFrameHeaderSize);
    if (!frame) return;
    if (hello_due_) {
        hello_due_ = false;
        FrameHeader{FrameType::hello, 0}.store(frame);
        link_.scratch.store(frame + kFrameHeaderSize);
        sending_ = true;
    } else {
        FrameHeader{FrameType::noop, credits_.send_noop()}.store(frame);
        ++link_.counts.noops;
    }
}

void VerbsConnection::probe() noexcept {
    if (link_.agenda.doorbell_holder) link_.agenda.doorbell_holder->ring();
    if (!sends_.ends_in_probe()) send_probe();
}

// Before the hello, iWARP lets the accepting side send nothing.
void VerbsConnection::send_probe() noexcept {
    if (state_ != State::connected || (!sending_ && link_.send_path.iwarp) || hello_due_ || paused_) return;
    probe_due_ = true;
    send_waiting();
}

void VerbsConnection::hurry_transfers() noexcept {
    if (transfers_.has_in_flight()) probe();
}

bool VerbsConnection::drained() noexcept {
    if (state_ == State::replied) return false;
    if (state_ != State::connected || (sends_.delivered() && !transfers_.has_waiting())) return true;
    probe();
    return false;
}

// InfiniBand and RoCE adapters give up by themselves on a request that goes unanswered, so it is enough that
// one is under way. The peer's adapter answers, so a stopped process stays alive.
void VerbsConnection::keep_alive() noexcept {
    if (state_ != State::connected) return;
    const bool advanced = std::exchange(retired_at_sweep_, sends_.retired()) != sends_.retired();
    if (link_.send_path.iwarp) return watch_stream(advanced);
    silent_sweeps_ = advanced ? 0 : silent_sweeps_ + 1;
    const unsigned last = link_.timeouts.silent_sweeps;
    // The adapter waits long before it resends. A later request makes the peer ask at once for what it
    // missed.
    const bool may_have_lost = sends_.unretired() > 0 && std::has_single_bit(silent_sweeps_);
    if (silent_sweeps_ == last || (silent_sweeps_ < last && may_have_lost)) send_probe();
    // Soft-RoCE starts its wait afresh with each new request.
    if (silent_sweeps_ >= last && sending_ && sends_.awaits_completion() && is_soft_roce_on_cable()) {
        paused_ = true;
        sending_ = false;
        sends_.allow_lone_frames(false);
    }
}

// TCP takes far too long to give up, and only a READ shows that the peer's adapter is there.
void VerbsConnection::watch_stream(bool advanced) noexcept {
    const bool stalled = !advanced && (sends_.awaits_completion() || awaits_hello_);
    silent_sweeps_ = stalled ? silent_sweeps_ + 1 : 0;
    if (silent_sweeps_ >= link_.timeouts.silent_sweeps) {
        go_down(FI_ETIMEDOUT, "the peer's adapter has not answered within FI_IBX_PEER_TIMEOUT");
    } else if (!sends_.awaits_read()) {
        probe();
    }
}

// Receiving

[[gnu::noinline]] void VerbsConnection::on_other_frame(ReceiveBuffer& buffer, uint32_t size) noexcept {
    const FrameHeader header = FrameHeader::load(buffer.data());
    if (size < kFrameHeaderSize) {
        refuse_frame("a frame that is shorter than its header");
    } else if (awaits_hello_ && header.type == FrameType::hello && size >= kHelloSize) {
        on_hello(buffer.data() + kFrameHeaderSize);
    } else if (awaits_hello_ || !established_) {
        refuse_frame("a frame before the hello");
    } else if (header.type == FrameType::noop) {
        if (!credits_.receive_noop(header.credits)) refuse_frame("a NOOP with too few or too many credits");
        if (blocked_) alert();
    } else if (header.type != FrameType::data) {
        refuse_frame("a frame of an unknown type");
    } else if (!distrusted_ && credits_.receive_data(header.credits)) {
        announce();
        return deliver(buffer, size);
    } else {
        refuse_frame(credits_.granted() == 0 ? "a frame that it had no credit for"
                                             : "more credits than it was owed");
    }
    discard(buffer);
}

// This is the cause to report even if the peer has hung up since.
void VerbsConnection::refuse_frame(const char* what) noexcept {
    if (std::exchange(distrusted_, true)) return;
    receiving_ = false;
    explain(EPROTO, "the peer sent ", what);
    if (state_ < State::failed) enter_failed();
}

// It can overtake the connection manager's word that the connection stands, or that word can be lost. The
// kernel then asks for it again. rdma_notify would spare that, but if the peer disconnects right after it,
// Linux forgets to cancel its reply, and cannot destroy the id until that has timed out, 70 seconds later.
void VerbsConnection::on_hello(const std::byte* body) noexcept {
    if (distrusted_) return;
    sends_.peer_scratch = Scratch::load(body);
    awaits_hello_ = false;
    established_ = true;
    if (state_ == State::accepting) enter(State::connected);
    sending_ = state_ == State::connected;
    announce();
    alert();
}

// A NOOP's buffer must be back before the credits that it brought are spent.
void VerbsConnection::discard(ReceiveBuffer& buffer) noexcept {
    if (!link_.strict) return give_back_shared(buffer);
    if (state_ < State::failed && !PrivateReceives::repost_one(queue_pair_, buffer)) {
        go_down(FI_EIO, "the adapter refused a receive buffer");
    }
}

// Fewer than a quarter of the window wait, so a peer that has run out is always owed a NOOP.
[[gnu::noinline]] void VerbsConnection::restock_later(ReceiveBuffer& buffer) noexcept {
    private_receives_.give_back(buffer);
    if (blocked_) alert();
    if (private_receives_.spent() < link_.window / 4 || Hook<Restocking>::linked()) return;
    link_.agenda.restocking.push_back(*this);
    link_.agenda.before_poll = true;
}

void VerbsConnection::restock() noexcept {
    if (state_ != State::connected) return;
    const unsigned count = private_receives_.spent();
    if (!private_receives_.repost(queue_pair_))
        return go_down(FI_EIO, "the adapter refused a receive buffer");
    credits_.release(count);
    if (credits_.noop_due()) alert();
}

// Completions and events

void VerbsConnection::on_other_completion(const ibv_wc& completion) noexcept {
    if (completion.status != IBV_WC_SUCCESS) return on_error(completion);
    if (!is_send(completion)) return on_other_frame(buffer_of(completion), completion.byte_len);
    sends_.note_completion(sequence_of(completion));
    alert();
}

[[gnu::noinline]] void VerbsConnection::on_error(const ibv_wc& completion) noexcept {
    const ibv_wc_status status = completion.status;
    if (!is_send(completion)) {
        if (!link_.strict) give_back_shared(buffer_of(completion));
        if (status == IBV_WC_LOC_LEN_ERR) return refuse_frame("a frame that is longer than agreed");
    } else if (status == IBV_WC_REM_ACCESS_ERR) {
        if (!link_.send_path.iwarp) sends_.note_completion(sequence_of(completion) - 1);
        transfers_.refuse_request(sequence_of(completion));
        alert();
        return go_down(FI_ECONNRESET,
                       "the peer's adapter refused a key or a range, which ends the connection");
    }
    if (status == IBV_WC_RETRY_EXC_ERR) {
        go_down(FI_ETIMEDOUT, "the peer's adapter does not answer: its process, host or cable is gone");
    } else if (status != IBV_WC_WR_FLUSH_ERR) {
        go_down(FI_EIO, "a work request failed: ", ibv_wc_status_str(status));
    } else if (established_) {
        // Until then the connection manager's event follows, and says more.
        go_down(FI_ECONNRESET, "the connection was broken off");
    }
}

void VerbsConnection::alert() noexcept {
    link_.agenda.after_poll = true;
    if (!Hook<Alerted>::linked()) link_.agenda.alerted.push_back(*this);
}

void VerbsConnection::announce() noexcept {
    if (state_ == State::replied) {
        link_.agenda.announced.push_back(*this);
        link_.agenda.before_poll = true;
    } else if (!established_) {
        return;
    }
    receiving_ = !awaits_hello_ && !distrusted_;
    if (!std::exchange(announced_, true)) link_.events.add(this, LinkEvent::Kind::up);
}

void VerbsConnection::attend() noexcept {
    if (state_ >= State::down) return;
    if (!announced_) announce();
    if (!report_finished()) return alert();
    if (state_ == State::failed) return halt();
    if (state_ != State::connected) return;
    if (has_waiting()) send_waiting();
    if (blocked_ && takes_frame() && !Hook<Waiting>::linked() && find_room(1)) {
        blocked_ = false;
        link_.events.add(this, LinkEvent::Kind::writable);
    }
}

// False if the batch has no room for all of it.
bool VerbsConnection::report_finished() noexcept {
    if (const unsigned confirmed = sends_.retire())
        link_.events.add(this, LinkEvent::Kind::confirmed, confirmed);
    while (link_.events.has_room()) {
        Transfer* transfer = transfers_.has_started() ? transfers_.take_finished() : nullptr;
        if (!transfer) return true;
        link_.events.add(this, LinkEvent::Kind::transferred).transfer = transfer;
    }
    return false;
}

void VerbsConnection::withhold_credits(bool withhold) noexcept {
    credits_.allow_noops(!withhold);
    if (credits_.noop_due()) alert();
}

void withhold_credits(Connection& connection, bool withhold) noexcept {
    static_cast<VerbsConnection&>(connection).withhold_credits(withhold);
}

} // namespace ibx::verbs
