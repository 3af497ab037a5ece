#include "protocol/cancel.h"

#include "match/matcher.h"
#include "protocol/collective.h"
#include "protocol/receive.h"
#include "session/loss.h"
#include "session/outbox.h"

namespace ibx {
namespace {

bool is_cancellable_kind(const Operation& request) {
    return request.context && !(request.flags & kPartOfCollective);
}

void withdraw(Operation& send) {
    Peer& peer = *send.peer;
    Engine& engine = peer.endpoint.engine;
    Operation& withdrawal = Operations::start(engine.operations.take(Role::answer, 0, nullptr, &peer), 0);
    withdrawal.remote_cookie = send.cookie();
    peer.endpoint.cancellable.remove(send);
    reply(withdrawal, Step::send_withdrawal);

    // An offer that has been matched gets no answer of its own, so a flush shows that the peer runs.
    peer.session.flush(wire::FlushLevel::delivered).wanted = true;
    if (std::exchange(peer.session.withdrawing, true)) return;
    peer.patience = Countdown(engine.settings.close_timeout);
    engine.set_timer(peer, peer.patience.next_look());
}

} // namespace

void make_cancellable(Operation& request) noexcept {
    if (is_cancellable_kind(request)) request.peer->endpoint.cancellable.add(request);
}

void cancel_queued(Operation& request) noexcept {
    Peer& peer = *request.peer;
    --peer.queued;
    finish(request, FI_ECANCELED, "the operation was cancelled");
    peer.endpoint.engine.flush_soon(peer);
}

void cancel(Endpoint& endpoint, void* context) {
    if (!endpoint.has_room_for_reports()) throw std::bad_alloc();
    if (cancel_receive(endpoint, context)) return;
    Operation* request = endpoint.cancellable.find(context);
    if (!request) return;
    if (request->step == Step::begin) {
        cancel_queued(*request);
    } else {
        withdraw(*request);
    }
    endpoint.engine.flush_peers();
}

void watch_withdrawals(Peer& peer) noexcept {
    if (!peer.session.withdrawing) return;
    if (!peer.patience.expired()) return peer.endpoint.engine.set_timer(peer, peer.patience.next_look());
    // Only what was cancelled ends as cancelled, since programs pass over that code.
    for (Operation& send : peer.waiting) {
        const bool withdrawn = send.role == Role::send && send.step == Step::await_sink &&
                               is_cancellable_kind(send) && !ContextIndex::holds(send);
        if (withdrawn) finish(send, FI_ECANCELED, "the send was cancelled");
    }
    lose(peer, FI_ECONNABORTED,
         "a send to it was cancelled, and it did not answer within FI_IBX_CLOSE_TIMEOUT");
}

bool send_withdrawal(Operation& withdrawal) noexcept {
    OutgoingFrame frame(*withdrawal.peer, sizeof(wire::Reference));
    if (!frame) return false;
    frame.put(wire::Reference{frame.header(wire::Type::withdrawal), withdrawal.remote_cookie});
    frame.commit();
    finish(withdrawal);
    return true;
}

void on_withdrawal(Peer& peer, FrameReader frame) {
    const auto cookie = frame.take<wire::Cookie>();
    Unexpected* offer = find_offer(peer, cookie);
    if (!offer || offer->is_claimed()) return;
    Operation& answer = take_for_peer(peer, Role::answer, 0);
    answer.remote_cookie = cookie;
    answer.status = wire::Status::cancelled;
    drop(*offer);
    reply(answer, Step::send_sink_done);
}

} // namespace ibx
