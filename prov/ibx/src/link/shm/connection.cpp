#include "link/shm/connection.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/failure.h"

namespace ibx::shm {

std::byte* ShmConnection::reserve(size_t size) noexcept {
    std::byte* frame =
        writer_.reader_attention() == Attention::closed ? nullptr : writer_.reserve_in_slots(size);
    return frame ? frame : reserve_slowly(size);
}

[[gnu::noinline]] std::byte* ShmConnection::reserve_slowly(size_t size) noexcept {
    if (writer_.reader_attention() == Attention::closed) peer_left();
    if (std::byte* frame = writer_.reserve(size)) return frame;
    if (state_ != State::open || !refresh_writer()) return nullptr;
    std::byte* frame = writer_.reserve_widening(size);
    if (frame || writer_.wants_room()) return frame;
    writer_.want_room();
    has_chores_ = true;
    if (writer_.room_came()) schedule(); // the reader may have missed the wish
    return nullptr;
}

bool ShmConnection::refresh_writer() noexcept {
    if (writer_.refresh()) return true;
    break_off(EPROTO, "the peer claims to have read frames that were never sent");
    return false;
}

void ShmConnection::commit(FrameFlags) noexcept {
    writer_.commit();
    if (writer_.reader_attention() == Attention::parked) [[unlikely]]
        ring_peer();
}

bool ShmConnection::send(ShortFrame& frame) noexcept {
    static_assert(sizeof frame.bytes <= kMaxPairedFrame);
    if (writer_.reader_attention() == Attention::closed || !writer_.put(frame.bytes, frame.size)) [[unlikely]]
        return Connection::send(frame);
    if (writer_.reader_attention() == Attention::parked) [[unlikely]]
        ring_peer();
    return true;
}

[[gnu::noinline]] void ShmConnection::ring_peer() noexcept {
    const uint32_t sleep = peer_doorbell_.ring(peer_button_);
    if (sleep != 0 && std::exchange(peer_last_sleep_, sleep) != sleep) socket_.nudge();
}

void ShmConnection::start(Transfer& transfer) noexcept {
    direct_.add(transfer);
    add_chore();
}

LinkEvent* ShmConnection::poll_with_chores(LinkEvent* events) noexcept {
    using enum LinkEvent::Kind;
    if (std::exchange(up_is_owed_, false)) events = add(events, up);
    if (state_ == State::open || state_ == State::draining) events = take_frames(events, false);
    if (state_ == State::open && direct_.busy()) events = advance_transfers(events);
    if (state_ == State::open && writer_.wants_room() && writer_.room_came()) {
        writer_.stop_wanting_room();
        events = add(events, writable);
    }
    if (state_ == State::failing || (state_ == State::draining && reader_.empty())) {
        state_ = State::down;
        events = add(events, down);
    }
    has_chores_ = state_ != State::open || direct_.busy() || writer_.wants_room();
    return events;
}

LinkEvent* ShmConnection::advance_transfers(LinkEvent* events) noexcept {
    direct_.copy_piece();
    // A peer that has closed may have reused its buffer while it was being read.
    if (writer_.reader_attention() == Attention::closed) direct_.fail_piece(FI_ECONNRESET);
    traits.can_read = direct_.permitted();
    while (Transfer* transfer = direct_.take_finished()) {
        if (transfer->error == FI_ECONNRESET) peer_left();
        events->transfer = transfer;
        events = add(events, LinkEvent::Kind::transferred);
    }
    if (direct_.busy()) link_.wake(); // the batch may be empty, yet nobody may sleep
    return events;
}

LinkEvent* ShmConnection::on_odd_slot(LinkEvent* events) noexcept {
    if (!in_daemon() && reader_.free_bulk_if_asked()) {
        link_.wake(); // the batch may be empty, yet nobody may sleep
        return events;
    }
    break_off(EPROTO, "the peer's ring holds a malformed frame header");
    state_ = State::down;
    return add(events, LinkEvent::Kind::down);
}

LinkEvent* ShmConnection::add(LinkEvent* events, LinkEvent::Kind kind) noexcept {
    events->connection = this;
    events->size = 0;
    events->kind = kind;
    return events + 1;
}

bool ShmConnection::has_work() const noexcept {
    if (state_ != State::open) return state_ == State::draining || state_ == State::failing;
    return up_is_owed_ || direct_.busy() || reader_.holds_frames() || !reader_.empty() ||
           (writer_.wants_room() && writer_.room_came());
}

void ShmConnection::discard_nudges() noexcept try {
    socket_.discard_nudges();
} catch (const std::exception& caught) {
    break_off(code_of(caught), caught.what());
}

// A child that ran no fork handler can keep a dead peer's socket open.
void ShmConnection::check_peer_process() noexcept {
    if (peer_pid_ == 0) return;
    const int opened = static_cast<int>(syscall(SYS_pidfd_open, peer_pid_, 0));
    const bool reaped = opened < 0 && errno == ESRCH;
    const UniqueFd process(opened);
    pollfd exit{.fd = opened, .events = POLLIN};
    if (reaped || ::poll(&exit, 1, 0) > 0) peer_left();
}

// Freeing pages takes the file's lock, which the peer can hold for good, in a write that waits for a page.
// So the daemon leaves that to its client.
void ShmConnection::trim() noexcept {
    if (state_ != State::open || !refresh_writer() || !writer_.has_idle_bulk()) return;
    if (!in_daemon()) return writer_.free_bulk();
    writer_.ask_reader_to_free_bulk();
    if (writer_.reader_attention() == Attention::parked) ring_peer();
}

void ShmConnection::set_parked(bool parked) noexcept {
    parked_ = parked;
    if (state_ == State::open) reader_.announce(parked ? Attention::parked : Attention::polling);
}

unsigned ShmConnection::count_idle_round() noexcept {
    const bool received = std::exchange(slots_at_last_round_, reader_.slots_read()) != reader_.slots_read();
    return idle_rounds_ = received || has_work() ? 0 : idle_rounds_ + 1;
}

void ShmConnection::peer_left() noexcept {
    if (state_ == State::open)
        end(State::draining, FI_ECONNRESET, "the peer closed the connection or exited");
}

void ShmConnection::break_off(int code, std::string_view reason) noexcept {
    if (state_ < State::failing) end(State::failing, code, reason);
}

void ShmConnection::end(State state, int code, std::string_view reason) noexcept {
    disconnect();
    state_ = state;
    fault.set(code, reason);
    add_chore();
}

void ShmConnection::close() noexcept {
    disconnect();
    direct_.abandon();
    state_ = State::down;
    owner = nullptr;
    Hook<Polled>::unlink();
    Hook<Parked>::unlink();
    link_.table[number_] = nullptr;
    link_.free_numbers.push_back(number_);
    // The batch in hand may point into this connection, so the next poll frees it, by ending its round early.
    link_.closed.move_to_back(*this);
    link_.polls_left_in_round = 1;
}

void ShmConnection::disconnect() noexcept {
    if (!socket_) return;
    if (state_ == State::open) reader_.announce(Attention::closed);
    writer_.set_window(0);
    link_.service_set.remove(socket_.fd());
    link_.wake_set.remove(socket_.fd());
    if (side_ == Side::connector && state_ <= State::accepted) link_.invitations.finish(*this);
    Hook<Queued>::unlink();
    if (in_daemon() && state_ == State::mapped) {
        socket_.hang_up();
        try {
            if (socket_.has_unread_output()) link_.unread_offers.push_back(std::move(socket_));
        } catch (const std::bad_alloc&) {
            // This segment is not counted against the client's limit.
        }
    }
    socket_ = {};
}

void ShmConnection::add_chore() noexcept {
    has_chores_ = true;
    schedule();
}

// Has the link poll this connection, for work that no peer will ring the doorbell for.
void ShmConnection::schedule() noexcept {
    if (!Hook<Polled>::linked()) link_.polled.push_back(*this);
    link_.wake();
}

std::string ShmConnection::describe() const {
    constexpr const char* kStates[] = {"dialled", "accepted", "invited", "withdrawn", "mapped",
                                       "open",    "draining", "failing", "down"};
    return concat("state=", kStates[static_cast<size_t>(state_)], " parked=", parked_,
                  " window=", writer_.window(), " in_flight=", writer_.in_flight(),
                  " wants_room=", writer_.wants_room(), " bulk_width=", writer_.bulk_width(),
                  " far=", copier_.reader_is_far(), " copying=", direct_.busy());
}

} // namespace ibx::shm
