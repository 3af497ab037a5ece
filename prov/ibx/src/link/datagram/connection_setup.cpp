#include "link/datagram/connection.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

// How a DatagramConnection starts and ends. Its handshake is one request and one answer, in rdma_cm's port
// space for datagrams.
namespace ibx::datagram {
namespace {

constexpr unsigned kTicksInCallSlot = 12; // peers that are stopped or gone must not keep other calls waiting

} // namespace

DatagramConnection::DatagramConnection(Shared& link, Slot slot)
    : link_(link),
      peer_(*link.find(slot)),
      sender_(link.chunks, std::max(peer_.mtu_units * kMtuUnit, kSmallestMtu), peer_.sent),
      receiver_(link.chunks, verbs::kMaxFrame, peer_.received),
      slot_(slot),
      acked_at_timer_(sender_.acked()),
      state_(peer_.dormant ? State::connected : State::undialled),
      up_reported_(peer_.dormant) {
    traits = {.kind = LinkKind::verbs,
              .confirmation = Confirmation::on_request,
              .max_frame = verbs::kMaxFrame,
              .stream_frame = verbs::kMaxFrame};
    peer_.holder = this;
    peer_.dormant = false;
    link.alive.push_back(*this);
    ++link.awake;
}

// The fields of the scratch byte carry the key and the slot. Only the accepting side gives a key.
verbs::Handshake DatagramConnection::own_handshake(Bytes greeting, const verbs::Preamble& preamble) const {
    const verbs::Scratch contact{peer_.key, uint32_t(slot_)};
    return {unsigned(link_.qp.mtu() / kMtuUnit), greeting, preamble, &contact};
}

bool DatagramConnection::adopt_peer(const verbs::Handshake& handshake) {
    const std::optional<verbs::Scratch> contact = handshake.scratch();
    if (!contact || !handshake.has_usable_limits()) return false;
    setup_->peer = handshake;
    peer_.key = contact->address;
    peer_.peer_slot = Slot(contact->key);
    peer_.mtu_units = std::min<size_t>(handshake.window(), link_.qp.mtu() / kMtuUnit);
    sender_.set_mtu(peer_.mtu_units * kMtuUnit);
    return true;
}

// Calling

// A call to port 0 asks whether a host is alive, and its answer must not be late.
void DatagramConnection::queue_connect(const Address& local, const Address& remote, Bytes greeting,
                                       const verbs::Preamble& preamble) {
    setup_.reset(new Setup{local, remote, own_handshake(greeting, preamble)});
    if (remote.port() == 0) {
        link_.undialled.push_front(*this);
    } else {
        link_.undialled.push_back(*this);
    }
}

void DatagramConnection::start_connect() noexcept try {
    enter(State::dialling);
    holds_call_slot_ = true;
    ++link_.calls_in_flight;
    setup_->id = link_.channel->create_id(this, verbs::Service::datagram);
    setup_->id->set_type_of_service(link_.settings.type_of_service);
    if (!setup_->id->resolve_address(setup_->local, setup_->remote)) {
        const int error = errno;
        return go_down(error == ENOMEM ? FI_ENOMEM : FI_EHOSTUNREACH, "no route from ", setup_->local, ": ",
                       std::strerror(error));
    }
    set_timer(kTicksInCallSlot);
} catch (const std::exception& caught) {
    go_down(code_of(caught), caught.what());
}

void DatagramConnection::free_call_slot() noexcept {
    if (!std::exchange(holds_call_slot_, false)) return;
    --link_.calls_in_flight;
    if (!link_.undialled.empty()) link_.remind();
}

void DatagramConnection::on_cm_event(const verbs::CmEvent& event) noexcept try {
    verbs::Id& id = *setup_->id;
    id.note_event(event);
    const std::string& device = link_.adapter->port().device;
    switch (event.type) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            if (id.adapter_name() != device)
                return go_down(FI_EHOSTUNREACH, "the route does not lead through ", device);
            setup_->local = id.local_address();
            id.resolve_route(link_.adapter->port(), link_.settings.type_of_service);
            resolving_route_ = true;
            return;
        case RDMA_CM_EVENT_ROUTE_RESOLVED:
            resolving_route_ = false;
            return id.connect({.private_data = setup_->own.data(), .private_data_len = setup_->own.size()});
        case RDMA_CM_EVENT_ESTABLISHED:
            return on_accepted(event);
        case RDMA_CM_EVENT_UNREACHABLE:
            return on_refused(event);
        case RDMA_CM_EVENT_ADDR_ERROR:
        case RDMA_CM_EVENT_ROUTE_ERROR:
            return go_down(FI_EHOSTUNREACH, "no RDMA route from ", setup_->local, ": ",
                           std::strerror(event.status < 0 ? -event.status : EIO));
        case RDMA_CM_EVENT_DEVICE_REMOVAL:
            return go_down(FI_ENODEV, "the adapter ", device, " was removed");
        default:
            return;
    }
} catch (const std::exception& caught) {
    go_down(code_of(caught), caught.what());
}

void DatagramConnection::on_accepted(const verbs::CmEvent& event) {
    if (!adopt_peer(event.handshake) || peer_.key == 0) return go_down(EPROTO, verbs::kOtherVersion);
    link_.start_for(*setup_->id);
    peer_.path = &link_.acquire_path(event.path);
    peer_.peer_qp = event.qp_num;
    if (!sender_.reserve(0)) throw std::bad_alloc();
    sender_.commit(PacketType::hello, false);
    enter(State::replied);
    schedule_and_wake();
}

// The kernel refuses with no private data when a backlog is full.
void DatagramConnection::on_refused(const verbs::CmEvent& event) {
    if (event.status < 0) return go_down(FI_ETIMEDOUT, verbs::kNoAnswer);
    if (event.status == verbs::kNobodyListens)
        return go_down(FI_ECONNREFUSED, "nobody listens at the peer's address");
    const verbs::Handshake& answer = setup_->peer = event.handshake;
    if (answer.absent()) return go_down(FI_EAGAIN, "the peer's backlog of connection requests is full");
    if (answer.puts_off()) return go_down(FI_EAGAIN, "the peer's adapter is not ready");
    go_down(FI_ECONNREFUSED,
            answer.well_formed() ? "the peer rejected the connection" : verbs::kOtherVersion);
}

// Answering

// The peer may have given up meanwhile, which is no failure of this side.
void DatagramConnection::accept(verbs::VerbsRequest& request, Bytes greeting,
                                const verbs::Preamble& preamble) {
    setup_.reset(new Setup{request.local_address(), request.remote_address()});
    if (!adopt_peer(request.event().handshake)) fail(EPROTO, verbs::kOtherVersion);
    peer_.key = random_bits() | 1;
    const verbs::CmId id = request.move_to(link_.channel, link_.adapter->port().device);
    try {
        link_.start_for(*id);
    } catch (const Failure& failure) {
        verbs::send_reject(*id, {}, verbs::Handshake::kAskOtherService);
        fail(FI_EAGAIN, failure.what());
    }
    enter(State::accepting);
    await_caller(0);
    const verbs::Handshake answer = own_handshake(greeting, preamble);
    const rdma_conn_param parameters{
        .private_data = answer.data(), .private_data_len = answer.size(), .qp_num = link_.qp.number()};
    if (!id->accept(parameters)) go_down(FI_ECONNRESET, "accepting the connection: ", std::strerror(errno));
}

// If this fails, the datagram is dropped, and the peer's probe is the next try.
bool DatagramConnection::on_first_datagram(const ibv_wc& completion) noexcept try {
    peer_.path = &link_.acquire_path(link_.qp.path_back(completion));
    peer_.peer_qp = completion.src_qp;
    enter(State::connected);
    up_reported_ = true;
    link_.events.add(this, LinkEvent::Kind::up);
    return true;
} catch (const std::exception& caught) {
    link_.failures.error("cannot answer the datagrams of ", setup_->remote, ": ", caught.what());
    return false;
}

void DatagramConnection::forget_setup() {
    if (state_ >= State::connected) setup_.reset();
}

// Ending

void DatagramConnection::enter(State next) noexcept {
    assert(next >= state_);
    if (next > State::dialling) {
        free_call_slot();
        resolving_route_ = false;
        if (setup_) setup_->id.reset();
    }
    state_ = next;
    timer_ticks_ = silent_ticks_ = 0;
    Hook<Timed>::unlink();
    Hook<Waiting>::unlink();
}

verbs::Arrivals DatagramConnection::arrivals() const noexcept {
    using enum verbs::Arrivals::Kind;
    return {up_reported_ ? unknown : none};
}

void DatagramConnection::retire() noexcept {
    owner = nullptr;
    enter(State::down);
    Hook<Scheduled>::unlink();
    link_.closed.move_to_back(*this);
    --link_.awake;
    link_.has_work = true;
}

void DatagramConnection::close() noexcept {
    const Uncancellable uncancellable;
    link_.say_goodbye(peer_, header_for(PacketType::goodbye));
    link_.free_association(slot_);
    retire();
}

Slot DatagramConnection::leave_dormant(void* holder) noexcept {
    assert(is_at_rest());
    peer_.holder = holder;
    peer_.dormant = true;
    peer_.sent = sender_.counts();
    peer_.received = receiver_.counts();
    peer_.frames = stream_->received;
    retire();
    return slot_;
}

std::string DatagramConnection::describe() const {
    constexpr const char* kStates[] = {"undialled", "dialling", "accepting", "replied",
                                       "connected", "failed",   "down"};
    return concat("state=", kStates[size_t(state_)], " datagrams=", link_.qp.number(),
                  " mtu=", peer_.mtu_units * kMtuUnit, " window=", sender_.window(),
                  " unacknowledged=", sender_.queued(), " blocked=", int(blocked_));
}

} // namespace ibx::datagram
