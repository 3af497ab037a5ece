#include "link/verbs/connection.h"

#include <rdma/fi_errno.h>

#include <bit>
#include <cassert>

namespace ibx::verbs {
namespace {

constexpr size_t kHelloSize = kFrameHeaderSize + Scratch::kWireSize;
constexpr char kSilent[] = "the peer's adapter has not answered within FI_IBX_PEER_TIMEOUT";

} // namespace

// Sending

std::byte* VerbsConnection::reserve(size_t size) noexcept {
    size += kFrameHeaderSize;
    if (!takes_single_frame(size)) return reserve_slow(size);
    std::byte* frame = sends_.begin_single_frame(size);
    put_data_header(frame);
    return frame + kFrameHeaderSize;
}

[[gnu::noinline]] std::byte* VerbsConnection::reserve_slow(size_t size) noexcept {
    take_doorbell();
    if (std::byte* frame = takes_frame() ? add_frame(size) : nullptr) {
        frame_in_chain_ = true;
        put_data_header(frame);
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
    if (!frame) wait_for_shared(link_.counts.buffer_waits);
    return frame;
}

void VerbsConnection::commit(FrameFlags flags) noexcept {
    if (flags.more || flags.confirm || frame_in_chain_) return commit_slow(flags);
    if (const int error = sends_.post_single_frame(qp_, sends_.begun_single_frame())) on_post_error(error);
}

[[gnu::noinline]] void VerbsConnection::commit_slow(FrameFlags flags) noexcept {
    if (!std::exchange(frame_in_chain_, false)) sends_.chain_single_frame();
    if (flags.confirm) sends_.confirm();
    ring_or_hold(flags.more);
}

bool VerbsConnection::send(ShortFrame& frame) noexcept {
    if (!takes_at_once(frame)) [[unlikely]]
        return send_slow(frame);
    send_at_once(frame, [] {});
    return true;
}

[[gnu::noinline]] bool VerbsConnection::send_slow(ShortFrame& frame) noexcept {
    if (!sends_.takes_signalled_single_frame(kFrameHeaderSize + frame.size) || !may_post_single())
        return Connection::send(frame);
    if (const int error = sends_.post_signalled_single_frame(qp_, make_single_frame(frame)))
        on_post_error(error);
    return true;
}

bool VerbsConnection::send_notice(Bytes notice) noexcept {
    take_doorbell();
    std::byte* frame = takes_frame() ? add_frame(kFrameHeaderSize + notice.size()) : nullptr;
    if (frame) {
        FrameHeader{FrameType::notice, credits_.send_notice(), stream_->received}.store(frame);
        std::ranges::copy(notice, frame + kFrameHeaderSize);
    }
    blocked_ |= !frame;
    ring_or_hold(false);
    return frame;
}

[[gnu::flatten]] void VerbsConnection::start(Transfer& transfer) noexcept {
    take_doorbell();
    const bool at_once = sending_ && !transfers_.has_waiting();
    if (at_once && transfers_.add_if_inline(transfer)) {
        if (transfer.quiet) note_unsignalled_transfer();
        return ring_or_hold(transfer.more);
    }
    transfers_.push(transfer);
    if (at_once) add_transfers();
    sends_.allow_single_frames(false);
    ring_or_hold(transfer.more && !transfers_.has_waiting());
}

void VerbsConnection::note_unsignalled_transfer() noexcept {
    if (!Hook<Unsignalled>::linked()) link_.work.unsignalled.push_back(*this);
}

[[gnu::noinline]] void VerbsConnection::add_transfers(bool only_one) noexcept {
    using enum TransferQueue::Outcome;
    while (transfers_.has_waiting()) {
        const TransferQueue::Outcome outcome = transfers_.add_next();
        if (outcome == no_buffer) wait_for_shared(link_.counts.buffer_waits);
        if (outcome == no_room) await_room(transfers_.room_for_next());
        if (outcome == too_early) ask_for_completion();
        if (outcome != added) return;
        note_unsignalled_transfer();
        if (only_one) return;
    }
}

// Unsignalled WRs free their slots only at a later completion. If they hold the slots that a long chain
// needs, this makes sure that such a completion comes.
void VerbsConnection::await_room(unsigned count) noexcept {
    find_room(count);
    if (!sends_.has_slots(count)) ask_for_completion();
}

void VerbsConnection::ask_for_completion() noexcept {
    if (sends_.awaits_completion()) return;
    if (!link_.send_path.chain_is_empty()) return sends_.signal_doorbell();
    if (!sends_.inside_transfer && find_room(1)) sends_.add_probe();
}

// False if `count` WRs do not fit. The connection runs again at its next completion if it lacks slots, and
// when another returns some if it lacks budget.
bool VerbsConnection::find_room(unsigned count) noexcept {
    if (sends_.has_room(count)) return true;
    if (sends_.has_slots(count)) {
        wait_for_shared(link_.counts.budget_waits);
    } else {
        ++link_.counts.slot_waits;
    }
    return false;
}

void VerbsConnection::wait_for_shared(uint64_t& count) noexcept {
    ++count;
    link_.send_path.replenished = false;
    if (!Hook<Waiting>::linked()) link_.work.starved.push_back(*this);
}

// The link has one chain of WRs. If another connection has left WRs in it, they are posted first.
void VerbsConnection::take_doorbell() noexcept {
    VerbsConnection* holder = link_.work.doorbell_holder;
    if (holder && holder != this) [[unlikely]]
        holder->ring();
}

// Posts the chain, unless more WRs follow at once. The chain is empty or holds only this connection's WRs.
void VerbsConnection::ring_or_hold(bool more) noexcept {
    const SendPath& path = link_.send_path;
    if (path.chain_is_empty()) return;
    if (!more || path.chain_is_long()) return ring();
    link_.work.doorbell_holder = this;
    link_.work.before_poll = true;
}

void VerbsConnection::ring() noexcept {
    assert(!link_.work.doorbell_holder || link_.work.doorbell_holder == this);
    link_.work.doorbell_holder = nullptr;
    if (const int error = sends_.ring(qp_)) return on_post_error(error);
    sends_.allow_single_frames(sending_ && !transfers_.has_waiting());
}

// A chain that fails midway has lost its signalled tail, so the connection cannot go on.
[[gnu::cold, gnu::noinline]] void VerbsConnection::on_post_error(int error) noexcept {
    go_down(FI_EIO, "the adapter refused a work request: ", std::strerror(std::abs(error)));
}

bool VerbsConnection::has_waiting() const {
    return hello_due_ || probe_due_ || paused_ || credits_.noop_due() || transfers_.has_waiting() ||
           sends_.owes_read();
}

// Posts what has been waiting. The hello and NOOPs come first, since they spend no credit and the peer may be
// waiting for them. Transfers come next. The protocol's frames are refused until those are posted, so that no
// frame passes a write.
[[gnu::noinline]] void VerbsConnection::send_waiting() noexcept {
    take_doorbell();
    if (paused_ && !sends_.awaits_completion()) {
        paused_ = false;
        sending_ = true;
    }
    if (hello_due_ || (sending_ && credits_.noop_due() && !sends_.inside_transfer)) add_link_frame();
    const bool was_inside_transfer = sends_.inside_transfer;
    if (sending_ && transfers_.has_waiting()) add_transfers(was_inside_transfer);
    if (was_inside_transfer && !sends_.inside_transfer) schedule(); // for the NOOP and the next transfer
    if ((sends_.owes_read() || probe_due_) && !sends_.inside_transfer) {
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
        FrameHeader{FrameType::hello, 0, 0}.store(frame);
        link_.scratch.store(frame + kFrameHeaderSize);
        sending_ = true;
    } else {
        FrameHeader{FrameType::noop, credits_.send_noop(), stream_->received}.store(frame);
        ++link_.counts.noops;
    }
}

void VerbsConnection::probe() noexcept {
    if (link_.work.doorbell_holder) link_.work.doorbell_holder->ring();
    if (!sends_.ends_in_probe()) send_probe();
}

// Before the hello, iWARP lets the accepting side send nothing.
void VerbsConnection::send_probe() noexcept {
    if (state_ != State::connected || (!sending_ && link_.send_path.iwarp) || hello_due_ || paused_) return;
    probe_due_ = true;
    send_waiting();
}

void VerbsConnection::flush_transfers() noexcept {
    if (transfers_.has_in_flight()) probe();
}

bool VerbsConnection::drained() noexcept {
    if (state_ == State::replied) return false;
    if (state_ != State::connected || (sends_.delivered() && !transfers_.has_waiting())) return true;
    probe();
    return false;
}

// InfiniBand and RoCE adapters time out by themselves on an unanswered WR, so the keepalive only makes sure
// that one is outstanding. The peer's adapter answers it, so a stopped process counts as alive.
void VerbsConnection::keep_alive() noexcept {
    if (state_ != State::connected) return;
    const bool advanced = std::exchange(retired_at_sweep_, sends_.retired()) != sends_.retired();
    if (link_.send_path.iwarp) return keep_alive_iwarp(advanced);
    const unsigned last = link_.timeouts.silent_sweeps;
    // While the last probe waits for room, silence says nothing about the path.
    silent_sweeps_ = advanced ? 0 : silent_sweeps_ + (silent_sweeps_ <= last || sends_.awaits_completion());
    if (times_out_itself_ && silent_sweeps_ >= link_.timeouts.final_sweeps)
        return go_down(FI_ETIMEDOUT, kSilent);
    // The adapter waits long before it resends. A later request makes the peer ask at once for what it
    // missed.
    const bool may_have_lost = sends_.unretired() > 0 && std::has_single_bit(silent_sweeps_);
    if (silent_sweeps_ == last || (silent_sweeps_ < last && may_have_lost)) send_probe();
    // Soft-RoCE restarts its ACK timer at each new WR, so posting must pause for the timer to run out.
    if (silent_sweeps_ >= last && sending_ && sends_.awaits_completion() && sends_.probes_by_read) {
        paused_ = true;
        sending_ = false;
        sends_.allow_single_frames(false);
    }
}

// TCP takes far too long to give up, and only a READ shows that the peer's adapter is there.
void VerbsConnection::keep_alive_iwarp(bool advanced) noexcept {
    const bool stalled = !advanced && (sends_.awaits_completion() || awaits_hello_);
    silent_sweeps_ = stalled ? silent_sweeps_ + 1 : 0;
    if (silent_sweeps_ >= link_.timeouts.silent_sweeps) {
        go_down(FI_ETIMEDOUT, kSilent);
    } else if (!sends_.awaits_read()) {
        probe();
    }
}

// Receiving

[[gnu::noinline]] void VerbsConnection::on_other_frame(ReceiveBuffer& buffer, uint32_t size) noexcept {
    const FrameHeader header = FrameHeader::load(buffer.data());
    heard_ = true;
    if (size < kFrameHeaderSize) {
        on_protocol_error("a frame that is shorter than its header");
    } else if (awaits_hello_ && header.type == FrameType::hello && size >= kHelloSize) {
        on_hello(buffer.data() + kFrameHeaderSize);
    } else if (awaits_hello_ || !established_ || !up_reported_) {
        on_protocol_error("a frame before the hello");
    } else if (header.type == FrameType::noop) {
        if (!credits_.receive_noop(header.credits))
            on_protocol_error("a NOOP with too few or too many credits");
        stream_->acked = header.ack;
        if (blocked_) schedule();
    } else if (header.type != FrameType::data && header.type != FrameType::notice) {
        on_protocol_error("a frame of an unknown type");
    } else if (!drops_frames_ && credits_.receive_data(header.credits)) {
        receiving_ = true;
        if (header.type == FrameType::data) return deliver(buffer, size, header.ack);
        stream_->acked = header.ack;
        return report_frame(this, LinkEvent::Kind::notice, buffer, size);
    } else {
        on_protocol_error(credits_.granted() == 0 ? "a frame that it had no credit for"
                                                  : "more credits than it was owed");
    }
    discard(buffer);
}

// A broken rule replaces any earlier fault, as it says more than the hang-up that may have followed it.
void VerbsConnection::on_protocol_error(const char* what) noexcept {
    if (std::exchange(drops_frames_, true)) return;
    receiving_ = false;
    set_fault(EPROTO, "the peer sent ", what);
    if (state_ < State::failed) enter_failed();
}

// The hello proves that the connection is established. It can arrive before rdma_cm's ESTABLISHED event, or
// the RTU message behind that event can be lost, and the kernel then resends its reply. rdma_notify would
// stop the resends. But if the peer disconnects right after that call, Linux fails to cancel the reply, and
// cannot destroy the id until it times out 70 seconds later.
void VerbsConnection::on_hello(const std::byte* body) noexcept {
    if (drops_frames_) return;
    sends_.peer_scratch = Scratch::load(body);
    awaits_hello_ = false;
    established_ = true;
    if (state_ == State::accepting) enter(State::connected);
    sending_ = state_ == State::connected;
    report_up();
    schedule();
}

// Returns the buffer of a frame that is not delivered. A private buffer is reposted at once: spending a
// NOOP's credits lets the peer send another NOOP, which needs that buffer.
void VerbsConnection::discard(ReceiveBuffer& buffer) noexcept {
    if (!link_.strict) return link_.give_back_shared(buffer);
    ReceiveChain one;
    one.push(buffer);
    if (state_ < State::failed && !one.post(qp_)) go_down(FI_EIO, "the adapter refused a receive buffer");
}

// Private buffers are reposted once a quarter of the window has gathered. A NOOP is due at half, so a peer
// that has spent all its credits is always sent one.
[[gnu::noinline]] void VerbsConnection::repost_later(ReceiveBuffer& buffer) noexcept {
    private_receives_->give_back(buffer);
    if (blocked_) schedule();
    if (private_receives_->spent() < link_.window / 4 || Hook<Reposting>::linked()) return;
    link_.work.reposting.push_back(*this);
    link_.work.before_poll = true;
}

void VerbsConnection::repost_receives() noexcept {
    if (state_ != State::connected) return;
    const unsigned count = private_receives_->spent();
    if (!private_receives_->repost(qp_)) return go_down(FI_EIO, "the adapter refused a receive buffer");
    credits_.release(count);
    if (credits_.noop_due()) schedule();
}

// Completions and events

void VerbsConnection::on_other_completion(const ibv_wc& completion) noexcept {
    if (completion.status != IBV_WC_SUCCESS) return on_error(completion);
    if (!is_send(completion)) return on_other_frame(buffer_of(completion), completion.byte_len);
    sends_.note_completion(sequence_of(completion));
    schedule();
}

[[gnu::noinline]] void VerbsConnection::on_error(const ibv_wc& completion) noexcept {
    const ibv_wc_status status = completion.status;
    if (!is_send(completion)) {
        if (!link_.strict) link_.give_back_shared(buffer_of(completion));
        if (status == IBV_WC_LOC_LEN_ERR) return on_protocol_error("a frame that is longer than agreed");
    } else if (status == IBV_WC_REM_ACCESS_ERR) {
        const uint64_t sequence = sequence_of(completion); // 0 for an unsignalled single frame
        if (!link_.send_path.iwarp && sequence > 0) sends_.note_completion(sequence - 1);
        transfers_.refuse_wr(sequence);
        schedule();
        return go_down(FI_ECONNRESET,
                       "the peer's adapter refused a key or a range, which ends the connection");
    }
    if (status == IBV_WC_RETRY_EXC_ERR) {
        go_down(FI_ETIMEDOUT, "the peer's adapter does not answer: its process, host or cable is gone");
    } else if (status != IBV_WC_WR_FLUSH_ERR) {
        go_down(FI_EIO, "a work request failed: ", ibv_wc_status_str(status));
    } else if (established_) {
        // Before the connection is established, rdma_cm's event follows a flush and gives the better reason.
        go_down(FI_ECONNRESET, "the connection was broken off");
    }
}

void VerbsConnection::schedule() noexcept {
    link_.work.after_poll = true;
    if (!Hook<Scheduled>::linked()) link_.work.scheduled.push_back(*this);
}

void VerbsConnection::report_up() noexcept {
    if (state_ == State::replied) {
        link_.work.replied.push_back(*this);
        link_.work.before_poll = true;
    } else if (!established_ || (awaits_hello_ && link_.send_path.iwarp)) {
        return; // on iWARP only the hello shows that the caller has the answer
    }
    receiving_ = heard_ && !awaits_hello_ && !drops_frames_;
    if (!std::exchange(up_reported_, true)) link_.events.add(this, LinkEvent::Kind::up);
}

void VerbsConnection::progress() noexcept {
    if (state_ >= State::down) return;
    if (!up_reported_) report_up();
    if (!report_finished()) return schedule();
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
    if (credits_.noop_due()) schedule();
}

} // namespace ibx::verbs
