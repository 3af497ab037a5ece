#pragma once

#include "session/finish.h"
#include "wire/frame.h"

// What goes to a peer next. Nothing here ever blocks an arriving frame: work that finds no room waits
// in its operation's record.
namespace ibx {

// One frame being built. It is false when the link has no room.
class OutgoingFrame : public FrameWriter {
public:
    OutgoingFrame(Peer& peer, size_t size) : OutgoingFrame(peer, peer.connection->reserve(size)) {}
    explicit operator bool() const { return reserved_; }

    wire::Header header(wire::Type type, uint8_t flags = 0, uint16_t detail = 0) const {
        return {type, flags, detail, peer_.session.ack_to_send};
    }

    void put_payload(const Buffer& buffer, size_t offset, size_t size) {
        buffer.load_into_frame(offset, *peer_.connection, skip(size), size);
    }

    void commit(FrameFlags flags = {}, bool begins_message = false) {
        peer_.session.ack_sent = peer_.session.ack_to_send;
        ++(begins_message ? peer_.session.messages_sent : peer_.session.other_frames);
        peer_.connection->commit(flags);
    }

private:
    OutgoingFrame(Peer& peer, std::byte* frame) : FrameWriter(frame), peer_(peer), reserved_(frame) {}

    Peer& peer_;
    bool reserved_;
};

// Whether the doorbell may wait: the application says so, or the backlog holds the next request.
inline bool more_follows(const Operation& request) {
    return (request.flags & FI_MORE) || !request.peer->requests.empty();
}

// Gives the peer if it can take another request now, and polls once before it gives null. That poll may
// find the peer to be another's second address, so `addressed` must not be used again. Throws Failure if a
// connected endpoint is not connected.
Peer* admit(Peer& addressed, bool is_message, size_t length);

// Takes over a started request that admit() allowed. It goes at once if nothing is ahead of it.
void submit(Operation& request) noexcept;

// Queues the frame that `step` names.
void reply(Operation& operation, Step step) noexcept;

// Leaves the operation until the peer or the link does what `step` names.
void await(Operation& operation, Step step) noexcept;

// A started record for one of the peer's requests, with a copy of the targets and `room` bytes of its own.
Operation& take_for_peer(Peer& peer, Role role, size_t length, std::span<const wire::Target> targets = {},
                         size_t room = 0);

// Answers a frame that wanted an ack.
[[gnu::always_inline]] inline void acknowledge(Peer& peer) {
    Session& session = peer.session;
    ++session.delivered;
    if (session.refusals_waiting == 0) session.ack_to_send = session.delivered;
    peer.endpoint.engine.acknowledge_soon(peer);
}
void refuse(Peer& peer, wire::Status status);

void on_ack(Peer& peer, uint32_t ack);
void on_refusal(Peer& peer, const wire::Header& header);
void on_flush(Peer& peer, const wire::Header& header);
void on_flushed(Peer& peer, const wire::Header& header);

} // namespace ibx
