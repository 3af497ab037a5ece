#include "protocol/cancel.h"

#include "protocol/rendezvous.h"
#include "session/loss.h"

namespace ibx {
namespace {

bool send_cancel_rts(Operation& notice) {
    if (!notice.peer->session.send(wire::Reference{{wire::Type::cancel_rts}, notice.remote_cookie}))
        return false;
    finish(notice);
    return true;
}

void withdraw(Operation& send) {
    Peer& peer = *send.peer;
    Flow& flow = peer.session.flow;
    Operation& notice = peer.table.operations.take(Role::answer, 0, nullptr, &peer).start(0);
    notice.remote_cookie = send.cookie();
    reply(notice, send_cancel_rts);
    peer.table.cancellable.remove(send);
    send.withdrawn = true;
    // An RTS that has been matched gets no answer of its own, so a flush shows that the peer runs.
    flow.flush(wire::FlushLevel::delivered).wanted = true;
    if (!flow.cancel_deadline)
        set_timer(peer, flow.cancel_deadline.emplace(peer.table.settings.close_timeout).next_look());
}

} // namespace

void cancel(Matcher& matcher, void* context) {
    const PeerTable& peers = matcher.peers;
    if (!peers.reporter.has_room()) throw std::bad_alloc();
    Operation* request = matcher.cancel(context) ? nullptr : peers.cancellable.find(context);
    if (!request) return;
    if (request->step == Step::begin) {
        cancel_queued(*request);
    } else {
        withdraw(*request);
    }
    flush_peers(peers.scheduler);
}

void watch_cancelled_sends(Peer& peer) noexcept {
    std::optional<Countdown>& deadline = peer.session.flow.cancel_deadline;
    if (!deadline) return;
    if (peer.session.connection->awaits_path()) deadline.emplace(peer.table.settings.close_timeout);
    if (!deadline->expired()) return set_timer(peer, deadline->next_look());
    // Only what was cancelled ends as cancelled, since programs pass over that code.
    for (Operation& send : peer.session.waiting) {
        if (send.withdrawn && send.step == Step::await_sink)
            finish(send, FI_ECANCELED, "the send was cancelled");
    }
    lose(peer, FI_ECONNABORTED,
         "a send to it was cancelled, and it did not answer within FI_IBX_CLOSE_TIMEOUT");
}

void on_cancel_rts(Matcher& matcher, Peer& peer, FrameReader frame) {
    const auto cookie = frame.take<wire::Cookie>();
    Unexpected* rts = find_unexpected_rts(peer, cookie);
    if (!rts || rts->is_claimed()) return;
    Operation& answer = take_for_peer(peer, Role::answer, 0);
    answer.remote_cookie = cookie;
    answer.status = wire::Status::cancelled;
    matcher.drop(*rts);
    reply(answer, send_fin);
}

} // namespace ibx
