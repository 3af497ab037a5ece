#include "link/shm/connection.h"

#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "link/shm/shm_link.h"
#include "support/failure.h"

namespace ibx::shm {
namespace {

// docs/links-shm.md has the measurements behind these.
constexpr size_t kStreamFrame = 16 << 10;
constexpr size_t kEagerLimit = 256 << 10;
constexpr size_t kEagerLimitBelowDirect = 12 << 10;

Lane& lane_read_by(Side side, const Mapping& segment) {
    return *reinterpret_cast<Lane*>(segment.data() + lane_offset(side));
}

} // namespace

ShmConnection::ShmConnection(ShmLink& link, Side side, Mapping segment, const Address& local, uint8_t group)
    : segment_(std::move(segment)),
      reader_(lane_read_by(side, segment_)),
      writer_(lane_read_by(other(side), segment_), link.bulk_budget()),
      link_(link),
      batch_(link.batch()),
      copier_(lane_read_by(other(side), segment_).ring.beacon),
      group_(group),
      local_(local) {
    link.placement().bind(&lane_read_by(side, segment_), sizeof(Lane));
    traits = {.kind = link.kind(),
              .confirmation = Confirmation::at_commit,
              .has_descriptors = link.kind() == LinkKind::shm,
              .max_frame = kMaxFrame,
              .stream_frame = kStreamFrame,
              .eager_limit = kEagerLimit,
              .direct_limit = SIZE_MAX};
}

ShmConnection::~ShmConnection() { disconnect(); }

void ShmConnection::attach(Socket socket) {
    socket_ = std::move(socket);
    link_.service_set().add(socket_.fd(), this);

    // The pid is 0 if the peer lies in another pid namespace. Then the socket alone shows its end.
    const pid_t pid = socket_.peer().pid;
    if (pid != 0) peer_process_ = UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
    if (peer_process_) link_.service_set().add(peer_process_.get(), this);
}

void ShmConnection::come_up(ReceivedHandshake& peer) {
    // From here on a packet is a nudge, which is for the sleeper and not for service().
    epoll_event hang_up{.events = EPOLLRDHUP, .data = {.ptr = this}};
    checked(epoll_ctl(link_.service_fd(), EPOLL_CTL_MOD, socket_.fd(), &hang_up), "watching a socket");
    link_.wake_set().add(socket_.fd(), this);

    peer_doorbell_ = std::move(peer.doorbell);
    peer_group_ = peer.group;
    writer_.set_window(std::min(peer.window, link_.window()));
    if (traits.has_descriptors) direct_.set_peer(socket_.peer().pid, peer.canary);
    choose_limits();
    state_ = State::open;
    up_is_owed_ = true;
    add_chore();
}

void ShmConnection::choose_limits() {
    if (direct_copies_pay() && direct_.try_permission()) {
        traits.eager_limit = kEagerLimitBelowDirect;
        traits.direct_limit = 0;
    }
    traits.can_read = direct_.permitted();
}

void ShmConnection::on_socket_event() noexcept {
    if (state_ != State::dialled) return peer_left();
    try {
        hear_reply();
    } catch (const std::exception& caught) {
        break_off(code_of(caught), caught.what());
    }
}

void ShmConnection::hear_reply() {
    std::optional<ReceivedHandshake> reply = receive_handshake(socket_);
    if (!reply) fail(FI_ECONNREFUSED, "the peer exited during the handshake");
    if (reply->kind == Handshake::Kind::connect) fail(EPROTO, "the peer answered a request with a request");
    greeting_ = std::move(reply->greeting);
    if (reply->kind == Handshake::Kind::reject) fail(FI_ECONNREFUSED, "the peer rejected the connection");
    come_up(*reply);
}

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
    if (writer_.room_came()) link_.attend(*this); // the reader may have missed the wish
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
    const uint32_t sleep = peer_doorbell_.ring(peer_group_);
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

LinkEvent* ShmConnection::report_corruption(LinkEvent* events) noexcept {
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

void ShmConnection::trim() noexcept {
    if (state_ == State::open && refresh_writer()) writer_.trim();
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
    link_.retire(*this);
}

void ShmConnection::disconnect() noexcept {
    if (!socket_) return;
    if (state_ == State::open) reader_.announce(Attention::closed);
    writer_.set_window(0);
    link_.service_set().remove(socket_.fd());
    link_.wake_set().remove(socket_.fd());
    if (peer_process_) link_.service_set().remove(peer_process_.get());
    socket_.hang_up();
    socket_ = {};
    peer_process_ = {};
}

void ShmConnection::add_chore() noexcept {
    has_chores_ = true;
    link_.attend(*this);
}

std::string ShmConnection::describe() const {
    constexpr const char* kStates[] = {"dialled", "open", "draining", "failing", "down"};
    return concat("state=", kStates[static_cast<size_t>(state_)], " parked=", parked_,
                  " window=", writer_.window(), " in_flight=", writer_.in_flight(),
                  " wants_room=", writer_.wants_room(), " bulk_width=", writer_.bulk_width(),
                  " far=", copier_.reader_is_far(), " copying=", direct_.busy());
}

} // namespace ibx::shm
