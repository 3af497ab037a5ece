#include "protocol/receive.h"

#include "protocol/bulk.h"
#include "protocol/shared_receives.h"
#include "protocol/unexpected.h"
#include "support/failure.h"

namespace ibx {
namespace {

[[gnu::always_inline]] inline wire::Envelope read_envelope(const wire::Header& header, FrameReader& frame) {
    return {header, frame.take<uint64_t>(), frame.take<uint64_t>()};
}

wire::Envelope envelope_of(const Unexpected& message) {
    return {{.flags = message.flags}, message.tag, message.data};
}

// A multi-receive buffer keeps in `moved` how much is taken, and in `length` the least that is worth keeping.
bool is_used_up(const Operation& whole) {
    const size_t left = whole.buffer.size() - whole.moved;
    return left == 0 || left < whole.length;
}

// The started operation that takes a message: the receive itself, or the next slice of its buffer.
Operation& assign(Operation& receive, Peer& peer, const wire::Envelope& envelope, size_t length) {
    Operation* taker = &receive;
    if (receive.flags & FI_MULTI_RECV) {
        taker = &peer.endpoint.engine.operations.take(Role::receive, receive.flags, receive.context, &peer);
        const size_t size = std::min(length, receive.buffer.size() - receive.moved);
        const Buffer::Part& memory = receive.buffer.front();
        taker->buffer.assign(memory.start + receive.moved, size, memory.descriptor);
        receive.moved += size;
        ++receive.slices;
    }
    Operations::start(*taker, length);
    if (taker != &receive) taker->parent = &receive;
    taker->step = Step::idle;
    taker->peer = &peer;
    taker->flags |= data_flag(envelope.header.flags);
    taker->tag = envelope.tag;
    taker->data = envelope.data;
    return *taker;
}

Operation& assign_posted(Operation& receive, Peer& peer, const wire::Envelope& envelope, size_t length) {
    PostedReceives& posted = peer.endpoint.inbox(receive.flags & FI_TAGGED).posted;
    const bool multiple = receive.flags & FI_MULTI_RECV;
    if (!multiple) posted.remove(receive); // while it still names the source that it was posted for
    Operation& taker = assign(receive, peer, envelope, length);
    if (multiple && is_used_up(receive)) {
        posted.remove(receive);
        receive.step = Step::idle;
    }
    return taker;
}

Operation* find_posted(Peer& peer, const wire::Envelope& envelope) {
    Endpoint& endpoint = peer.endpoint;
    const bool tagged = envelope.header.flags & wire::kTagged;
    if (endpoint.shared_receives && !tagged) endpoint.shared_receives->hand_to(endpoint);
    return endpoint.inbox(tagged).posted.find(envelope.tag, peer);
}

// Takes the next bytes of an eager message, and ends the receive with the last.
void absorb(Operation& receive, Bytes payload) {
    Session& session = receive.peer->session;
    receive.buffer.store(receive.moved, payload);
    receive.moved += payload.size();
    if (receive.moved < receive.length) {
        session.arriving_receive = &receive;
        return await(receive, Step::await_tail);
    }
    if (session.arriving_receive == &receive) session.arriving_receive = nullptr;
    finish(receive);
}

void deliver(Operation& taker, Unexpected& message) {
    switch (message.form) {
        case Unexpected::Form::payload:
            absorb(taker, message.contents());
            break;
        case Unexpected::Form::offer:
            accept_offer(taker, Exposure::read(FrameReader(message.contents())));
            break;
        case Unexpected::Form::lost:
            finish(taker, FI_ECONNRESET, "the sender went away before the claimed message had arrived");
            break;
    }
    drop(message);
}

void report_probe(Endpoint& endpoint, const Operation& probe, const Unexpected& message, size_t length) {
    if (!(probe.flags & FI_COMPLETION) || !endpoint.receive_queue) return;
    const uint64_t flags = (probe.flags & kReceiveReportFlags) | data_flag(message.flags);
    endpoint.receive_queue->push({probe.context, flags, length, nullptr, message.data, message.tag},
                                 message.peer->address);
}

// The probe becomes a silent receive with no room, so that the sender is still answered.
void discard(Operation& probe, Unexpected& message) {
    probe.buffer.clear();
    probe.role = Role::answer;
    deliver(assign(probe, *message.peer, envelope_of(message), message.length), message);
}

void end_unmatched(Endpoint& endpoint, Operation& receive, int error, std::string_view reason) {
    receive.step = Step::idle;
    if ((receive.flags & FI_MULTI_RECV) && receive.slices > 0) {
        receive.status = wire::Status::failed; // its last slice reports it
        return;
    }
    report_unmatched(endpoint, receive, error, reason);
    endpoint.engine.operations.give_back(receive);
}

// Returns whether the receive can take more.
bool take_unexpected(Endpoint& endpoint, Operation& receive) {
    const bool multiple = receive.flags & FI_MULTI_RECV;
    UnexpectedMessages& unexpected = endpoint.inbox(receive.flags & FI_TAGGED).unexpected;
    while (Unexpected* message = unexpected.find(receive.tag, receive.ignore, receive.peer)) {
        const bool complete =
            message->form == Unexpected::Form::payload && message->stored == message->length;
        if (complete && takes_whole(receive, message->length)) {
            deliver_whole(receive, *message->peer, envelope_of(*message), message->contents());
            drop(*message);
            return false;
        }
        Operation& taker = assign(receive, *message->peer, envelope_of(*message), message->length);
        const bool more = multiple && !is_used_up(receive);
        receive.step = more ? Step::posted : Step::idle;
        deliver(taker, *message);
        if (!more) return false;
    }
    return true;
}

} // namespace

void match_or_post(Endpoint& endpoint, Operation& receive) {
    if (receive.flags & FI_MULTI_RECV) {
        Operations::start(receive, endpoint.min_multi_receive);
        receive.slices = 0;
    }
    repost_receive(endpoint, receive);
    endpoint.engine.flush_peers();
}

void repost_receive(Endpoint& endpoint, Operation& receive) {
    if (!take_unexpected(endpoint, receive)) return;
    if (endpoint.ended) return end_unmatched(endpoint, receive, FI_ECANCELED, "the connection has ended");
    endpoint.inbox(receive.flags & FI_TAGGED).posted.add(receive);
}

void peek(Endpoint& endpoint, Operation& probe) {
    endpoint.engine.poll();
    UnexpectedMessages& unexpected = endpoint.inbox(true).unexpected;
    Unexpected* message = unexpected.find(probe.tag, probe.ignore, probe.peer);
    if (!message) return end_unmatched(endpoint, probe, FI_ENOMSG, "no such message");

    report_probe(endpoint, probe, *message, message->length);
    if (probe.flags & FI_DISCARD) {
        discard(probe, *message);
        return endpoint.engine.flush_peers();
    }
    if (probe.flags & FI_CLAIM) claim(*message, probe.context);
    endpoint.engine.operations.give_back(probe);
}

void receive_claimed(Endpoint& endpoint, Operation& receive) {
    for (Unexpected& message : endpoint.claimed) {
        if (message.claimant != receive.context) continue;
        if (receive.flags & FI_DISCARD) {
            report_probe(endpoint, receive, message, 0);
            discard(receive, message);
        } else {
            deliver(assign(receive, *message.peer, envelope_of(message), message.length), message);
        }
        return endpoint.engine.flush_peers();
    }
    endpoint.engine.operations.give_back(receive);
    fail(FI_EINVAL, "FI_CLAIM names no message; pass the context that FI_PEEK | FI_CLAIM used");
}

void cancel_receive(Endpoint& endpoint, void* context) {
    for (Inbox& inbox : endpoint.inboxes) {
        const auto found =
            inbox.posted.select([context](const Operation& receive) { return receive.context == context; });
        if (found.empty()) continue;
        inbox.posted.remove(*found.front());
        return end_unmatched(endpoint, *found.front(), FI_ECANCELED, "the receive was cancelled");
    }
}

size_t fail_receives(Endpoint& endpoint, const Peer* source, int error, std::string_view reason) noexcept {
    size_t count = 0;
    for (Inbox& inbox : endpoint.inboxes) {
        inbox.posted.for_each([&](Operation& receive) {
            if (source && receive.peer != source) return;
            inbox.posted.remove(receive);
            end_unmatched(endpoint, receive, error, reason);
            ++count;
        });
    }
    return count;
}

void on_message(Peer& peer, const wire::Header& header, FrameReader frame) {
    const wire::Envelope envelope = read_envelope(header, frame);
    const Bytes payload = frame.rest();
    Operation* receive = find_posted(peer, envelope);
    if (!receive) {
        keep_unexpected(peer, envelope, payload.size(), Unexpected::Form::payload, payload);
    } else if (takes_whole(*receive, payload.size())) {
        peer.endpoint.inbox(header.flags & wire::kTagged).posted.remove(*receive);
        deliver_whole(*receive, peer, envelope, payload);
    } else {
        absorb(assign_posted(*receive, peer, envelope, payload.size()), payload);
    }
    if (header.flags & wire::kWantsAck) acknowledge(peer);
}

void on_message_head(Peer& peer, const wire::Header& header, FrameReader frame) {
    const wire::Envelope envelope = read_envelope(header, frame);
    const auto length = frame.take<uint64_t>();
    Session& session = peer.session;
    if (session.arriving_receive || session.arriving_message) violation("a message began inside another");
    if (length > kMaxEagerSize || frame.rest().size() >= length)
        violation("a message's head has a wrong length");

    if (Operation* receive = find_posted(peer, envelope)) {
        return absorb(assign_posted(*receive, peer, envelope, length), frame.rest());
    }
    session.arriving_message =
        &keep_unexpected(peer, envelope, length, Unexpected::Form::payload, frame.rest());
}

void on_message_tail(Peer& peer, const wire::Header& header, FrameReader frame) {
    const Bytes payload = frame.rest();
    Operation* receive = peer.session.arriving_receive;
    Unexpected* message = peer.session.arriving_message;
    const size_t missing = receive   ? receive->length - receive->moved
                           : message ? message->room - message->stored
                                     : 0;
    if (payload.empty() || payload.size() > missing) violation("a tail does not fit its message");

    if (receive) {
        absorb(*receive, payload);
    } else {
        copy_payload(message->storage() + message->stored, payload.data(), payload.size());
        message->stored += payload.size();
        if (payload.size() == missing) peer.session.arriving_message = nullptr;
    }
    if (header.flags & wire::kWantsAck) acknowledge(peer);
}

void on_message_offer(Peer& peer, const wire::Header& header, FrameReader frame) {
    const wire::Envelope envelope = read_envelope(header, frame);
    const Exposure offer = Exposure::read(frame);
    if (Operation* receive = find_posted(peer, envelope)) {
        return accept_offer(assign_posted(*receive, peer, envelope, offer.length), offer);
    }
    // What is kept is what was checked, not the frame, which the peer may have changed since.
    const EncodedExposure checked(offer.cookie, offer.length, {offer.fragments, offer.fragment_count});
    keep_unexpected(peer, envelope, offer.length, Unexpected::Form::offer, checked.bytes());
}

} // namespace ibx
