#pragma once

#include "protocol/send.h"

// Whether a request that goes through the outbox is taken now, or gets -FI_EAGAIN.
namespace ibx {

// Polls, and gives the peer that `addressed` then stands for, if that has room. The poll may find it to be
// another's second address, so `addressed` must not be used again. Throws Failure if FI_EP_MSG is not
// connected.
Peer* admit_after_poll(Peer& addressed, bool is_message);

// Calls `post` with the peer and gives 0, or gives -FI_EAGAIN. `length` is that of a message, and 0 for RMA
// and atomics.
ssize_t post_if_admitted(Peer& addressed, bool is_message, size_t length, auto post) {
    Session& session = addressed.session;
    session.allowance -= message_cost(std::min(length, session.flow.eager_limit));
    const bool at_once =
        session.express_limit > 0 && session.allowance >= 0 && has_room(addressed, is_message);
    Peer* peer =
        at_once && CompletionQueue::all_have_room() ? &addressed : admit_after_poll(addressed, is_message);
    if (peer) post(*peer);
    return peer ? 0 : -FI_EAGAIN;
}

} // namespace ibx
