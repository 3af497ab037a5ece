#include <algorithm>
#include <cassert>

#include "link/verbs/connection.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"
#include "support/threads/signals.h"

// How a VerbsConnection starts and ends: the rdma_cm events, the QP's states, and teardown.
namespace ibx::verbs {
namespace {

constexpr int kMostReadsInFlight = 16;
constexpr uint8_t kEndlessRnrRetries = 7;
constexpr uint8_t kRnrDelayCode = 14; // 1.28 ms, where the default is 655

// Up to a few frames, copying twice costs less than a rendezvous's round trip.
constexpr size_t kEagerLimit = 16 << 10;
// A longer source on a GPU always sends an RTS, after which staging would only add to its cost.
constexpr size_t kDirectLimit = (4 << 10) + 1;

constexpr char kBrokenOff[] = "the handshake was broken off";

const char* text_of(int status) { return std::strerror(status < 0 ? -status : EIO); }

} // namespace

ConnectionTraits traits_on(bool iwarp) {
    return {.kind = LinkKind::verbs,
            .confirmation = iwarp ? Confirmation::never : Confirmation::on_request,
            .has_descriptors = true,
            .can_read = true,
            .can_write = true,
            .checks_keys = true,
            .learns_keys = !iwarp,
            .max_frame = kMaxFrame,
            .stream_frame = kMaxFrame,
            .eager_limit = kEagerLimit,
            .direct_limit = kDirectLimit};
}

VerbsConnection::VerbsConnection(Resources& link, const Address& local, const Address& remote)
    : link_(link),
      sends_(link.send_path),
      transfers_(link.send_path, sends_),
      setup_(new Setup{local, remote}),
      private_receives_(link.strict ? new PrivateReceives(link.cq, link.receive_buffers) : nullptr) {
    traits = traits_on(link.adapter->is_iwarp());
    link.work.alive.push_back(*this);
}

// Connecting

// A connect to port 0, where nobody listens, is how the protocol asks whether a host is alive. It goes to the
// front of the queue, so that the answer is not late.
void VerbsConnection::queue_connect(Bytes greeting, const Preamble& preamble) {
    setup_->own = Handshake(link_.window, greeting, preamble);
    if (setup_->remote.port() == 0) {
        link_.work.undialled.push_front(*this);
    } else {
        link_.work.undialled.push_back(*this);
    }
}

void VerbsConnection::start_connect() noexcept try {
    enter(State::dialling);
    link_.work.dialling.push_back(*this);
    ++link_.work.connects_in_flight;
    id_ = link_.channel->create_id(this);
    id_->set_type_of_service(link_.settings.type_of_service);
    if (!id_->resolve_address(setup_->local, setup_->remote)) {
        const int error = errno;
        go_down(error == ENOMEM ? FI_ENOMEM : FI_EHOSTUNREACH, "no route from ", setup_->local, ": ",
                text_of(-error));
    }
} catch (const std::exception& caught) {
    go_down(code_of(caught), caught.what());
}

// On InfiniBand a route comes from the subnet administrator. The cap exists to protect that, so a connect
// keeps its slot while it resolves a route.
void VerbsConnection::yield_connect_slot() noexcept {
    if (!resolving_route_) free_connect_slot();
}

void VerbsConnection::free_connect_slot() noexcept {
    if (state_ != State::dialling || !Hook<Waiting>::linked()) return;
    assert(link_.work.connects_in_flight > 0);
    Hook<Waiting>::unlink();
    --link_.work.connects_in_flight;
    if (!link_.work.undialled.empty()) link_.service_event.signal();
}

void VerbsConnection::on_cm_event(const CmEvent& event) noexcept try {
    if (event.type != RDMA_CM_EVENT_ADDR_CHANGE) request_open_ = false;
    id_->note_event(event);
    if (state_ >= State::failed) return;
    switch (event.type) {
        case RDMA_CM_EVENT_ADDR_RESOLVED:
            if (id_->adapter_name() != link_.adapter->port().device) {
                return go_down(FI_EHOSTUNREACH, "the route does not lead through ",
                               link_.adapter->port().device);
            }
            setup_->local = id_->local_address();
            id_->resolve_route(link_.adapter->port(), link_.settings.type_of_service);
            resolving_route_ = true;
            return;
        case RDMA_CM_EVENT_ROUTE_RESOLVED: {
            resolving_route_ = false;
            create_qp();
            if (!modify_qp(IBV_QPS_INIT)) return;
            id_->connect(conn_param(setup_->own));
            request_open_ = true;
            return;
        }
        case RDMA_CM_EVENT_CONNECT_RESPONSE:
            return on_reply(event);
        case RDMA_CM_EVENT_ESTABLISHED:
            if (state_ == State::dialling) on_reply(event); // iWARP has both in one
            return on_established();
        case RDMA_CM_EVENT_REJECTED:
            return on_rejected(event);
        case RDMA_CM_EVENT_ADDR_ERROR:
        case RDMA_CM_EVENT_ROUTE_ERROR:
            return go_down(FI_EHOSTUNREACH, "no RDMA route from ", setup_->local, ": ",
                           text_of(event.status));
        case RDMA_CM_EVENT_UNREACHABLE:
            return go_down(FI_ETIMEDOUT, kNoAnswer);
        case RDMA_CM_EVENT_CONNECT_ERROR:
            return go_down(FI_ECONNRESET, kBrokenOff, ": ", text_of(event.status));
        case RDMA_CM_EVENT_DISCONNECTED:
            return go_down(FI_ECONNRESET, kPeerGone);
        case RDMA_CM_EVENT_DEVICE_REMOVAL:
            return go_down(FI_ENODEV, "the adapter ", link_.adapter->port().device, " was removed");
        default:
            return;
    }
} catch (const std::exception& caught) {
    go_down(code_of(caught), caught.what());
}

// The link moves the queue pair through its states itself, since rdma_create_qp works only on librdmacm's
// context.
void VerbsConnection::create_qp() {
    ibv_qp_init_attr init_attr = Adapter::qp_init_attr(link_.send_path.limits, link_.cq.get());
    init_attr.srq = link_.strict ? nullptr : link_.srq->get();
    init_attr.cap.max_recv_wr = link_.strict ? link_.window + Credits::kNoopReserve : 0;
    link_.drop_orphans();
    const auto queues = link_.strict ? std::shared_ptr<const void>(link_.cq.shared()) : link_.srq->shared();
    while (!(owned_qp_ = link_.cq.path().create_qp(init_attr, queues))) {
        const int error = errno;
        if (error == ENOMEM && link_.adapter->cache().evict()) continue;
        const bool is_full = error != EIO && error != ENODEV; // drivers agree on no number for that
        fail(is_full ? kNoQueuePair : error, "creating a queue pair: ", std::strerror(error));
    }
    qp_ = owned_qp_.get();
    link_.qps.add(qp_->qp_num, *this);
}

// False, with the connection failed, if the peer has given up. Each move takes only the attributes in its
// mask.
bool VerbsConnection::modify_qp(ibv_qp_state state) {
    ibv_qp_attr attributes{.qp_state = state};
    int mask = 0;
    if (!id_->qp_attributes(attributes, mask)) {
        go_down(FI_ECONNRESET, kBrokenOff, ": ", text_of(-errno));
        return false;
    }
    const rdma_conn_param own = conn_param(setup_->own);
    attributes.max_dest_rd_atomic = std::min(attributes.max_dest_rd_atomic, own.responder_resources);
    attributes.max_rd_atomic = std::min(attributes.max_rd_atomic, own.initiator_depth);
    attributes.min_rnr_timer = kRnrDelayCode;
    attributes.retry_cnt = Timeouts::kRetries;
    attributes.timeout = link_.timeouts.ack_timeout;
    // On RoCE this field is the VLAN priority, which the kernel derives from the type of service.
    if (link_.settings.service_level && link_.adapter->port().transport == "InfiniBand")
        attributes.ah_attr.sl = *link_.settings.service_level;
    check_verb(ibv_modify_qp(qp_, &attributes, mask), "setting up a queue pair");
    if (state == IBV_QPS_RTS)
        times_out_itself_ = link_.timeouts.final_sweeps > 0 && attributes.rnr_retry == 0;
    if (state != IBV_QPS_RTR) return true;
    awaits_last_wqe_ = !link_.strict;
    first_psn_ = attributes.rq_psn;
    sends_.mtu_shift = 7 + attributes.path_mtu;
    // When packets are lost or reordered, Soft-RoCE (Linux 6.12) ends a long READ short yet as a success,
    // spends its retries on a long WRITE that is advancing, and refuses a READ that is repeated after an
    // empty WRITE. Between two ends with one address, it hands packets over directly and loses none.
    if (link_.adapter->is_soft_roce() && !setup_->local.same_host(setup_->remote)) {
        sends_.max_wr_bytes = 128U << attributes.path_mtu;
        sends_.probes_by_read = true;
    }
    return true;
}

// INIT is entered again to set the peer's access rights, which are known only now. On iWARP the kernel moves
// the QP to RTR and RTS.
bool VerbsConnection::move_qp_to_rts() {
    if (!modify_qp(IBV_QPS_INIT)) return false;
    return link_.adapter->is_iwarp() || (modify_qp(IBV_QPS_RTR) && modify_qp(IBV_QPS_RTS));
}

void VerbsConnection::post_receives() {
    if (link_.strict) private_receives_->post_all(qp_, link_.window + Credits::kNoopReserve);
}

// The RNR count governs the peer's sends, so each side asks for what its own buffers need.
rdma_conn_param VerbsConnection::conn_param(const Handshake& handshake) const {
    const ibv_device_attr& limits = link_.adapter->attributes();
    return {.private_data = handshake.data(),
            .private_data_len = handshake.size(),
            .responder_resources = uint8_t(std::min(limits.max_qp_rd_atom, kMostReadsInFlight)),
            .initiator_depth = uint8_t(std::min(limits.max_qp_init_rd_atom, kMostReadsInFlight)),
            .retry_count = Timeouts::kRetries,
            .rnr_retry_count = link_.strict ? uint8_t{0} : kEndlessRnrRetries,
            .srq = !link_.strict,
            .qp_num = qp_->qp_num};
}

void VerbsConnection::adopt_peer_limits(const CmEvent& event) {
    setup_->peer = event.handshake;
    credits_ = Credits(link_.window, setup_->peer.window());
}

// The peer may have given up meanwhile, which is no failure of this side.
void VerbsConnection::accept(VerbsRequest& request, Bytes greeting, const Preamble& preamble) {
    id_ = request.move_to(link_.channel, link_.adapter->port().device, this);
    enter(State::accepting);
    awaits_hello_ = true;
    const CmEvent& event = request.event();
    adopt_peer_limits(event);
    setup_->own = Handshake(link_.window, greeting, preamble, &link_.scratch);
    try {
        create_qp();
        if (!move_qp_to_rts()) return;
        post_receives();
    } catch (const std::exception& caught) {
        send_reject(*id_, {}, code_of(caught) == kNoQueuePair ? Handshake::kAskOtherService : 0);
        throw;
    }
    rdma_conn_param parameters = conn_param(setup_->own);
    parameters.responder_resources = std::min(parameters.responder_resources, event.responder_resources);
    parameters.initiator_depth = std::min(parameters.initiator_depth, event.initiator_depth);
    if (!id_->accept(parameters)) {
        go_down(FI_ECONNRESET, "accepting the connection: ", text_of(-errno));
    }
}

// The peer has accepted. The QP stays in INIT until the owner has seen the peer's greeting, so the owner can
// close the connection before a wrong peer reaches any memory.
void VerbsConnection::on_reply(const CmEvent& event) {
    const std::optional<Scratch> scratch = event.handshake.scratch();
    if (!scratch || !event.handshake.has_usable_limits()) return go_down(EPROTO, kOtherVersion);
    adopt_peer_limits(event);
    sends_.peer_scratch = *scratch;
    post_receives();
    answered_ = hello_due_ = true;
    enter(State::replied);
    schedule();
    link_.wake_event.signal();
}

void VerbsConnection::finish_connect() noexcept try {
    const Uncancellable uncancellable;
    if (!move_qp_to_rts()) return;
    if (!id_->establish()) return go_down(FI_ECONNRESET, kBrokenOff, ": ", text_of(-errno));
    on_established();
} catch (const std::exception& caught) {
    go_down(code_of(caught), caught.what());
}

void VerbsConnection::on_established() {
    if (state_ >= State::connected) return;
    established_ = true;
    enter(State::connected);
    // The hello lets the peer send, so on iWARP it waits until the owner is sure to see the greeting first.
    if (up_reported_) send_waiting();
    schedule();
    link_.wake_event.signal();
}

// The kernel sends a consumer reject with no private data when a backlog is full, and when a request arrives
// on a port other than the one that its address is routed through.
void VerbsConnection::on_rejected(const CmEvent& event) {
    if (state_ == State::connected) return go_down(FI_ECONNRESET, kPeerGone);
    if (state_ != State::dialling) return go_down(FI_ECONNRESET, "the peer gave up connecting");
    setup_->peer = event.handshake;
    answered_ = true;
    if (event.handshake.puts_off()) {
        go_down(FI_EAGAIN, "the peer's adapter is not ready, or has no queue pair to spare");
    } else if (event.handshake.well_formed()) {
        go_down(FI_ECONNREFUSED, "the peer rejected the connection");
    } else if (!event.handshake.absent()) {
        go_down(FI_ECONNREFUSED, kOtherVersion);
    } else if (event.status == kRejectedByConsumer || event.status == kRejectedAsStale) {
        go_down(FI_EAGAIN,
                "the peer's backlog of connection requests is full, or they reach it on the wrong one of "
                "several ports on a subnet; if so, name one port in FI_IBX_DEVICES");
    } else if (id_->doubts_refusal()) {
        go_down(FI_EHOSTUNREACH, "nobody listens at the peer's address, or its host has a new LID");
    } else if (event.status == kRejectedForNoListener || link_.adapter->is_iwarp()) {
        go_down(FI_ECONNREFUSED, "nobody listens at the peer's address");
    } else {
        go_down(FI_EHOSTUNREACH, "the peer's kernel rejected the connection, with the InfiniBand reason ",
                event.status);
    }
}

// Ending

void VerbsConnection::on_qp_event(ibv_event_type type) noexcept {
    if (type == IBV_EVENT_QP_LAST_WQE_REACHED) {
        awaits_last_wqe_ = false;
        return;
    }
    if (type == IBV_EVENT_QP_ACCESS_ERR) {
        go_down(FI_ECONNRESET, "the peer used a wrong key or range, which ends the connection");
    } else {
        go_down(FI_EIO, "the adapter reports: ", ibv_event_type_str(type));
    }
}

// States only ever advance.
void VerbsConnection::enter(State next) noexcept {
    assert(next >= state_);
    WorkLists& work = link_.work;
    free_connect_slot();
    state_ = next;
    Hook<Waiting>::unlink();
    if (next < State::failed) return;
    sending_ = hello_due_ = probe_due_ = paused_ = false;
    sends_.allow_single_frames(false);
    if (next == State::halted) work.halted.push_back(*this);
    if (next == State::closed) work.closed.push_back(*this);
}

void VerbsConnection::enter_failed() noexcept {
    enter(State::failed);
    if (link_.work.doorbell_holder == this) ring();
    schedule();
    link_.wake_event.signal();
}

// Once the QP is in ERR and the CQ has been drained, every frame that will ever arrive is in the CQ's
// backlog.
[[gnu::cold, gnu::noinline]] void VerbsConnection::halt() noexcept {
    const Uncancellable uncancellable;
    if (qp_) stop_qp();
    enter(State::halted);
}

[[gnu::cold, gnu::noinline]] void VerbsConnection::report_down() noexcept {
    if (!report_finished()) return;
    receiving_ = false;
    drops_frames_ = true;
    enter(State::down);
    link_.events.add(this, LinkEvent::Kind::down);
}

// The peer's first WR that moves data is a frame. So if none has come, nothing has; and if one has, a PSN
// that is still the first shows a driver which does not report it.
Arrivals VerbsConnection::arrivals() const noexcept {
    using enum Arrivals::Kind;
    if (!qp_ || (!heard_ && !link_.fatal_error && !link_.cq.unreadable())) return {none};
    const uint32_t packets = packets_received().value_or(0);
    return {packets != 0 ? counted : unknown, packets};
}

// The driver is asked once, when a packet is known to have come.
bool VerbsConnection::resumes_writes() noexcept {
    if (!link_.counts_packets && heard_ && state_ == State::connected)
        link_.counts_packets = counts_packets();
    return link_.counts_packets.value_or(false);
}

// The count of a QP that should have stopped and has not is of no use.
std::optional<uint32_t> VerbsConnection::packets_received() const noexcept {
    const Uncancellable uncancellable;
    ibv_qp_attr attributes{};
    ibv_qp_init_attr unused{};
    if (link_.adapter->is_iwarp() ||
        ibv_query_qp(qp_, &attributes, IBV_QP_STATE | IBV_QP_RQ_PSN, &unused) != 0 ||
        (state_ >= State::halted && attributes.qp_state != IBV_QPS_ERR)) {
        return std::nullopt;
    }
    return (attributes.rq_psn - first_psn_) & kPsnMask;
}

void VerbsConnection::close() noexcept {
    const Uncancellable uncancellable;
    if (link_.work.doorbell_holder == this) ring();
    owner = nullptr;
    const bool had_stopped = state_ == State::down;
    enter(State::closed);
    WorkLists& work = link_.work;
    if (work.next_to_sweep == this) work.next_to_sweep = work.alive.after(*this);
    Hook<Alive>::unlink();
    if (qp_) let_go_of_qp(had_stopped);
    id_.reset();
    transfers_.abandon();
    link_.note_freed_room();
}

// On iWARP rdma_disconnect waits for the handshake to end. Until then, destroying the id tells the peer.
void VerbsConnection::stop_qp() noexcept {
    const NoSigpipe no_sigpipe;
    if (!established_ || !link_.adapter->is_iwarp()) {
        ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
        // A QP that goes on running must not outlive the memory of its requests.
        if (ibv_modify_qp(qp_, &attributes, IBV_QP_STATE) != 0) awaits_last_wqe_ = false;
    }
    if (established_) id_->disconnect();
    link_.fetch_completions();
}

// A QP in ERR may still hold a shared buffer, which would be lost with it. So it lives until the adapter
// reports its last WQE, and keeps its share of the CQ meanwhile. Its completions are orphans from here on.
void VerbsConnection::let_go_of_qp(bool had_stopped) noexcept {
    stop_qp();
    link_.qps.remove(std::exchange(qp_, nullptr)->qp_num);
    link_.may_have_orphans = true;
    // An iWARP driver holds on to the queue pair until the connect ends. Soft-RoCE does so until its last
    // packets have left, which on a dead path takes seconds.
    const bool may_block = link_.adapter->is_iwarp() ? request_open_ : had_stopped && sends_.probes_by_read;
    if (may_block) id_->destroy_with_id(owned_qp_);
    if (may_block || !awaits_last_wqe_ || link_.fatal_error) return destroy_qp();
    silent_sweeps_ = 0;
    link_.work.draining.move_to_back(*this);
}

// Some drivers drop a destroyed QP's completions, which would lose the SRQ buffers that they name. Others
// keep them and reuse the QP number. So the CQ is drained before and after the QP is destroyed.
void VerbsConnection::destroy_qp() noexcept {
    assert(state_ == State::closed);
    const Uncancellable uncancellable;
    link_.fetch_completions();
    owned_qp_.reset();
    link_.fetch_completions();
    link_.may_have_orphans = true;
    sends_.abandon();
    link_.work.closed.move_to_back(*this);
    link_.note_freed_room();
}

std::string VerbsConnection::describe() const {
    constexpr const char* kStates[] = {"undialled", "dialling", "replied", "accepting", "connected",
                                       "failed",    "halted",   "down",    "closed"};
    return concat("state=", kStates[size_t(state_)], " queue_pair=", qp_ ? qp_->qp_num : 0,
                  " receive_buffers=", link_.strict ? "strict" : "shared", " credits=", credits_.available(),
                  " granted=", credits_.granted(), " owed=", credits_.owed(),
                  " send_slots=", sends_.unretired(), " transfers_waiting=", int(transfers_.has_waiting()),
                  " blocked=", int(blocked_), " awaits_hello=", int(awaits_hello_));
}

} // namespace ibx::verbs
