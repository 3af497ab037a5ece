// A ShmConnection's part in the handshake, from its first packet until it is open.

#include "link/shm/connection.h"
#include "support/failure.h"

namespace ibx::shm {
namespace {

constexpr size_t kDirectLimit = 16 << 10; // from here on, the copy is chosen by measuring
constexpr size_t kEagerLimit = 256 << 10;

constexpr size_t kMostUnreadSegments = 16; // an honest client has two for each link
constexpr int kPacketsAtOnce = 8;          // an honest peer has sent at most four

} // namespace

ShmConnection::ShmConnection(Resources& link, Side side, const Address& local, size_t number)
    : state_(side == Side::connector ? State::dialled : State::accepted),
      writer_(link.bulk_budget),
      link_(link),
      side_(side),
      number_(number),
      local_(local) {
    traits = {.kind = link.kind,
              .confirmation = Confirmation::at_commit,
              .has_descriptors = link.kind == LinkKind::shm,
              .copies_when_polled = true,
              .measures_copies = true,
              .max_frame = kMaxFrame,
              .stream_frame = kStreamFrame,
              .eager_limit = kEagerLimit,
              .direct_limit = kDirectLimit};
}

// If the peer has already gone, the next service() finds the socket closed.
void ShmConnection::begin(Socket socket, const Handshake& first) {
    socket_ = std::move(socket);
    peer_pid_ = socket_.peer().pid;
    link_.service_set.add(socket_.fd(), this);
    send_handshake(socket_, first);
}

void ShmConnection::on_socket_event() noexcept {
    if (state_ >= State::open) return peer_left();
    try {
        if (receive_packets()) answer_peer();
    } catch (const std::exception& caught) {
        fail_handshake(caught);
    }
}

// A later packet can withdraw an earlier one, so the peer is answered only once its queue is empty. True if
// it is.
bool ShmConnection::receive_packets() {
    for (int packets = 0; packets < kPacketsAtOnce && state_ < State::open; ++packets) {
        std::optional<ReceivedHandshake> packet = receive_handshake(socket_);
        if (!packet) return true;
        if (!handle_packet(*packet)) fail(EPROTO, "the peer's handshake is out of order");
    }
    return false;
}

// False if the packet is out of order.
bool ShmConnection::handle_packet(ReceivedHandshake& packet) {
    using enum Handshake::Kind;
    if (side_ == Side::acceptor) return handle_connectors_packet(packet);
    if (state_ == State::dialled && (packet.kind == accept || packet.kind == reject)) {
        greeting_ = std::move(packet.greeting);
        if (packet.kind == reject) fail(FI_ECONNREFUSED, "the peer rejected the connection");
        state_ = State::accepted;
        link_.invitations.note_accept(*this);
    } else if (state_ == State::accepted && packet.kind == ready) {
        link_.invitations.invite_in_turn(*this);
    } else if (state_ == State::accepted && packet.kind == memory) {
        link_.invitations.finish(*this);
        use_segment(std::move(packet.segment), packet.bulk_bytes);
        adopt_peer(packet);
        state_ = State::mapped;
    } else {
        return false;
    }
    return true;
}

bool ShmConnection::handle_connectors_packet(ReceivedHandshake& packet) {
    using enum Handshake::Kind;
    if (packet.kind == invite || packet.kind == withdraw) {
        if (state_ != State::mapped) state_ = packet.kind == invite ? State::invited : State::withdrawn;
        return true;
    }
    if (packet.kind != doorbell || state_ != State::mapped) return false;
    if (in_daemon() && socket_.has_unread_output()) return false;
    adopt_peer(packet);
    enter_open();
    return true;
}

void ShmConnection::answer_peer() {
    if (state_ == State::withdrawn) {
        state_ = State::accepted;
        send_control(Handshake::Kind::ready);
    }
    try {
        if (state_ == State::invited) send_memory();
        if (state_ == State::mapped && side_ == Side::connector) send_doorbell();
    } catch (const Failure& failure) {
        // Other programs have filled the user's allowance of descriptors in flight, perhaps only for now.
        if (failure.code() != ETOOMANYREFS) throw;
        if (!retrying_) retrying_.emplace(link_.connect_timeout);
        if (retrying_->expired()) fail(FI_ETIMEDOUT, failure.what());
        link_.retrying.move_to_back(*this);
    }
}

void ShmConnection::send_memory() {
    // Descriptors that a client leaves unread count against the daemon's user, and so against every client.
    if (in_daemon() && link_.segment_sent.size() + link_.unread_segments.size() >= kMostUnreadSegments)
        fail(ETOOMANYREFS, "the process does not take the memory that it asks for");
    Handshake packet = description(Handshake::Kind::memory);
    packet.bulk_bytes = largest_bulk_area();
    const size_t size = segment_bytes(packet.bulk_bytes);
    const UniqueFd segment = create_sealed("ibx-rings", size);
    use_segment(map_sealed(segment, size), packet.bulk_bytes);
    send_handshake(socket_, packet, std::array{link_.doorbell_memory.get(), segment.get()});
    state_ = State::mapped;
    link_.segment_sent.move_to_back(*this);
}

void ShmConnection::send_doorbell() {
    if (!send_handshake(socket_, description(Handshake::Kind::doorbell),
                        std::array{link_.doorbell_memory.get()}))
        fail(FI_ECONNRESET, "the peer closed the connection during the handshake");
    enter_open();
}

Handshake ShmConnection::description(Handshake::Kind kind) const {
    const auto bit = Doorbell::Bit::number(number_);
    return {.kind = kind,
            .group = bit.group,
            .member = bit.member,
            .window = link_.window,
            .canary = traits.has_descriptors ? link_.canary_page.canary() : Canary{}};
}

void ShmConnection::use_segment(Mapping segment, uint32_t bulk_bytes) {
    segment_ = std::move(segment);
    const Lane inbound = Lane::in(segment_.data(), side_, bulk_bytes);
    const Lane outbound = Lane::in(segment_.data(), other(side_), bulk_bytes);
    link_.placement.bind(inbound.ring, lane_bytes(bulk_bytes));
    reader_.attach(inbound);
    writer_.attach(outbound);
}

void ShmConnection::adopt_peer(ReceivedHandshake& peer) {
    peer_doorbell_ = std::move(peer.doorbell);
    peer_bit_ = {peer.group, peer.member};
    peer_window_ = peer.window;
    if (traits.has_descriptors) cma_.set_peer(peer_pid_, peer.canary);
}

void ShmConnection::enter_open() {
    // From here on a packet is only a wake-up for a sleeping thread. service() needs to see just the hang-up.
    epoll_event hang_up{.events = EPOLLRDHUP, .data = {.ptr = this}};
    checked(epoll_ctl(link_.service_set.fd(), EPOLL_CTL_MOD, socket_.fd(), &hang_up), "watching a socket");
    link_.wake_set.add(socket_.fd(), this);
    link_.open.move_to_back(*this);

    writer_.set_window(std::min(peer_window_, link_.window));
    cma_.try_permission();
    publish_advice();
    state_ = State::open;
    up_is_owed_ = true;
    request_slow_poll();
}

// No operation waits on an acceptor's connection yet, so nobody else would report its fault.
void ShmConnection::fail_handshake(const std::exception& cause) noexcept {
    if (side_ == Side::acceptor) link_.dropped_callers.note(local_, cause);
    const bool left_after_accept = code_of(cause) == FI_ECONNREFUSED && state_ != State::dialled;
    go_down(left_after_accept ? FI_ECONNRESET : code_of(cause), cause.what());
}

} // namespace ibx::shm
