#include "session/flush.h"

namespace ibx {
namespace {

using wire::FlushLevel;

constexpr FlushLevel kFlushLevels[] = {FlushLevel::delivered, FlushLevel::matched};

Flush& flush_named_by(Peer& peer, const wire::Header& header) {
    if (header.detail >= std::size(kFlushLevels)) violation("the level of a flush is unknown");
    return peer.session.flow.flush(FlushLevel(header.detail));
}

} // namespace

bool fence_holds(const Operation& request) {
    Session& session = request.peer->session;
    const bool awaits_match = request.role == Role::send && (request.flags & FI_MATCH_COMPLETE);
    Flush& flush = session.flow.flush(awaits_match ? FlushLevel::matched : FlushLevel::delivered);
    const bool unflushed = flush.messages_done != session.flow.messages_sent;
    flush.wanted |= unflushed && !flush.out;
    return unflushed || session.unfinished > session.queued;
}

bool send_flush(Peer& peer) {
    for (const FlushLevel level : kFlushLevels) {
        Flush& flush = peer.session.flow.flush(level);
        if (!flush.wanted || flush.out) continue;
        if (!peer.session.send(wire::Header{wire::Type::flush, 0, uint16_t(level)})) return false;
        flush.wanted = false;
        flush.out = true;
        flush.messages_asked = peer.session.flow.messages_sent;
    }
    return true;
}

bool send_flushed(Peer& peer) {
    for (const FlushLevel level : kFlushLevels) {
        Flush& flush = peer.session.flow.flush(level);
        if (!flush.owed || (level == FlushLevel::matched && peer.unexpected > 0)) continue;
        if (!peer.session.send(wire::Header{wire::Type::flushed, 0, uint16_t(level)})) return false;
        flush.owed = false;
    }
    return true;
}

void on_flush(Peer& peer, const wire::Header& header) {
    if (std::exchange(flush_named_by(peer, header).owed, true))
        violation("a flush came before the last was answered");
    flush_soon(peer);
}

void on_flushed(Peer& peer, const wire::Header& header) {
    Flush& flush = flush_named_by(peer, header);
    if (!std::exchange(flush.out, false)) violation("a flush was answered that was not asked for");
    flush.messages_done = flush.messages_asked;
    peer.session.flow.awaits_sign_of_life = false;
    // Only a flush that followed the cancel shows that the peer has seen it.
    if (FlushLevel(header.detail) == FlushLevel::delivered && !flush.wanted)
        peer.session.flow.cancel_deadline.reset();
    flush_soon(peer);
}

} // namespace ibx
