// rdma_cm's RDMA_PS_UDP: one request and one reply, which tell the caller a UD queue pair's address. The
// acceptor forgets a request once it has answered, so a repeat of it is a new one.
#include "sim/addressing.h"
#include "sim/cm_id.h"

namespace ibx::sim::sidr {
namespace {

using State = CmId::State;

constexpr size_t kRequestDataBytes = 180;
constexpr size_t kReplyDataBytes = 136;
constexpr int kUnsupported = 1;
constexpr int kRejected = 2;

void conclude(CmId& id, int status, const Offer& offer) {
    if (id.state != State::connecting) return;
    id.state = State::closed;
    id.report(status == 0 ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_UNREACHABLE, status, offer);
}

void on_timeout(CmId& id) { conclude(id, -ETIMEDOUT, {}); }

void tell(CmId& caller, int status, const Offer& offer = *make_offer({}, kReplyDataBytes)) {
    caller.later([=](CmId& self) { conclude(self, status, offer); });
}

void reply(CmId& id, int status, const Offer& offer) {
    id.state = State::closed;
    CmId* caller = find_id(id.peer_number);
    if (!caller) return;
    if (reaches_peers_host(id)) {
        tell(*caller, status, offer);
    } else if (!has_timeouts()) {
        caller->later(on_timeout);
    }
}

void take_request(CmId& id, const Offer& offer) {
    CmId* listener = listener_at(id.ps, id.route.addr.dst_addr);
    const int refusal = world().refusals[adapter_with(id.route.addr.dst_addr)->index];
    if (!listener || refusal == kRejectedForNoListener) return tell(id, kUnsupported);
    if (refusal != 0 || listener->backlog_left == 0) return tell(id, kRejected);
    hand_to_listener(id, *listener, offer);
}

// True once there is no need to send it again.
bool send_request(CmId& id, const Offer& offer) {
    if (id.state != State::connecting) return true;
    if (!reaches_peers_host(id)) return false;
    const CmId* acceptor = find_id(id.peer_number);
    if (!acceptor || acceptor->state != State::requested) take_request(id, offer);
    return !has_timeouts();
}

std::optional<Offer> offer_of(const rdma_conn_param* parameters, size_t room) {
    if (!parameters) return std::nullopt;
    auto offer = make_offer(*parameters, room);
    if (offer) offer->parameters = {};
    return offer;
}

} // namespace

int connect(CmId& id, const rdma_conn_param* parameters) {
    if (is_iwarp()) return fail_with(EOPNOTSUPP);
    const auto offer = offer_of(parameters, kRequestDataBytes);
    if (!offer) return fail_with(EINVAL);
    id.state = State::connecting;
    id.later([offer](CmId& self) {
        self.keep_trying(
            kResendPeriod, kResendLimit, [offer](CmId& same) { return send_request(same, *offer); },
            on_timeout);
    });
    return 0;
}

int accept(CmId& id, const rdma_conn_param* parameters) {
    auto offer = offer_of(parameters, kReplyDataBytes);
    if (!offer) return fail_with(EINVAL);
    if (world().accept_hook) world().accept_hook(offer->private_data);
    const CmId* caller = find_id(id.peer_number);
    offer->service = {.ah_attr = caller ? caller->path() : ibv_ah_attr{},
                      .qp_num = id.qp ? id.qp->qp_num : parameters->qp_num,
                      .qkey = RDMA_UDP_QKEY};
    ++world().counters.service_lookups;
    reply(id, 0, *offer);
    return 0;
}

int reject(CmId& id, const void* private_data, uint8_t size) {
    const rdma_conn_param parameters{private_data, size};
    const auto offer = offer_of(&parameters, kReplyDataBytes);
    if (!offer) return fail_with(EINVAL);
    reply(id, kRejected, *offer);
    return 0;
}

} // namespace ibx::sim::sidr
