#include "protocol/receive.h"

#include "match/matcher.h"
#include "match/shared_receives.h"
#include "protocol/collective.h"
#include "protocol/rendezvous.h"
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
    if (peer.endpoint.connected_type && taker->role == Role::receive)
        peer.endpoint.receive_order.push_back(*taker);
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
    if (receive.status == wire::Status::ok) receive.buffer.store(receive.moved, payload);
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
            finish(taker, FI_ECONNRESET,
                   "the message was lost: its sender's connection ended before it had arrived");
            break;
    }
    drop(message);
}

void report_probe(Endpoint& endpoint, const Operation& probe, const Unexpected& message, size_t length) {
    if (!(probe.flags & FI_COMPLETION) || !endpoint.receive_queue) return;
    const uint64_t flags = (probe.flags & kReceiveReportFlags) | data_flag(message.flags);
    push_from(*message.peer, {probe.context, flags, length, nullptr, message.data, message.tag});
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

// Gives an unexpected message to a receive that is in no list, or to a multi-receive buffer that may be.
// Says whether the receive can take more.
bool take_message(Endpoint& endpoint, Operation& receive, Unexpected& message) {
    const bool complete = message.form == Unexpected::Form::payload && message.stored == message.length;
    if (complete && takes_whole(endpoint, receive, message.length)) {
        deliver_whole(receive, *message.peer, envelope_of(message), message.contents());
        drop(message);
        return false;
    }
    Operation& taker = assign(receive, *message.peer, envelope_of(message), message.length);
    const bool more = (receive.flags & FI_MULTI_RECV) && !is_used_up(receive);
    receive.step = more ? Step::posted : Step::idle;
    deliver(taker, message);
    return more;
}

Unexpected* find_unexpected(Inbox& inbox, const Operation& receive) {
    return inbox.unexpected.find(receive.tag, receive.ignore, receive.peer);
}

// For a call that reports at once. With no room for that, the call fails.
void make_room_or_give_back(Endpoint& endpoint, Operation& receive) {
    if (endpoint.has_room_for_reports() || (receive.flags & kPartOfCollective)) return;
    endpoint.engine.operations.give_back(receive);
    throw std::bad_alloc();
}

} // namespace

void match_or_post(Endpoint& endpoint, Operation& receive) {
    make_room_or_give_back(endpoint, receive);
    if (receive.flags & FI_MULTI_RECV) {
        Operations::start(receive, endpoint.min_multi_receive);
        receive.slices = 0;
    }
    Inbox& inbox = endpoint.inbox(receive.flags & FI_TAGGED);
    bool takes_more = true;
    try {
        while (Unexpected* message = takes_more ? find_unexpected(inbox, receive) : nullptr) {
            if (!endpoint.has_room_for_reports()) throw std::bad_alloc();
            takes_more = take_message(endpoint, receive, *message);
        }
    } catch (const std::bad_alloc&) {
        // Posted, it would let a later message pass those that are still here.
        takes_more = false;
        end_unmatched(endpoint, receive, FI_ENOMEM, "there is no memory to report more messages");
    }
    if (takes_more && endpoint.ended) {
        end_unmatched(endpoint, receive, FI_ECANCELED, "the connection has ended");
    } else if (takes_more) {
        inbox.posted.add(receive);
    }
    endpoint.engine.flush_peers();
}

void rematch_receives(Inbox& inbox, const Peer& source) {
    inbox.posted.for_each([&](Operation& receive) {
        if (receive.peer != &source) return;
        for (bool takes_more = true;
             Unexpected* message = takes_more ? find_unexpected(inbox, receive) : nullptr;) {
            Operation& taker = assign_posted(receive, *message->peer, envelope_of(*message), message->length);
            takes_more = &taker != &receive && receive.step == Step::posted;
            deliver(taker, *message);
        }
    });
}

void peek(Endpoint& endpoint, Operation& probe) {
    make_room_or_give_back(endpoint, probe);
    Unexpected* message = find_unexpected(endpoint.inbox(true), probe);
    if (!message) return end_unmatched(endpoint, probe, FI_ENOMSG, "no such message");
    if (probe.flags & FI_DISCARD) {
        report_probe(endpoint, probe, *message, message->length);
        discard(probe, *message);
        return endpoint.engine.flush_peers();
    }
    endpoint.engine.operations.give_back(probe); // nothing below takes another, so it stays as it is
    if (probe.flags & FI_CLAIM) claim(*message, probe.context);
    report_probe(endpoint, probe, *message, message->length);
}

void receive_claimed(Endpoint& endpoint, Operation& receive) {
    make_room_or_give_back(endpoint, receive);
    const auto claim = endpoint.claimed.lower_bound(receive.context);
    if (claim == endpoint.claimed.end() || claim->first != receive.context) {
        endpoint.engine.operations.give_back(receive);
        fail(FI_EINVAL, "FI_CLAIM names no message; pass the context that FI_PEEK | FI_CLAIM used");
    }
    Unexpected& message = *claim->second;
    endpoint.claimed.erase(claim);
    if (receive.flags & FI_DISCARD) {
        report_probe(endpoint, receive, message, 0);
        discard(receive, message);
    } else {
        deliver(assign(receive, *message.peer, envelope_of(message), message.length), message);
    }
    endpoint.engine.flush_peers();
}

bool cancel_receive(Endpoint& endpoint, void* context) {
    for (Inbox& inbox : endpoint.inboxes) {
        Operation* receive = inbox.posted.oldest_with(context);
        if (!receive) continue;
        inbox.posted.remove(*receive);
        end_unmatched(endpoint, *receive, FI_ECANCELED, "the receive was cancelled");
        return true;
    }
    return false;
}

size_t fail_receives(Endpoint& endpoint, const Peer* source, int error, std::string_view reason) noexcept {
    size_t count = 0;
    for (Inbox& inbox : endpoint.inboxes) {
        while (Operation* receive = source ? inbox.posted.oldest_from(*source) : inbox.posted.oldest()) {
            inbox.posted.remove(*receive);
            end_unmatched(endpoint, *receive, error, reason);
            ++count;
        }
    }
    return count;
}

void on_message(Peer& peer, const wire::Header& header, FrameReader frame) {
    const wire::Envelope envelope = read_envelope(header, frame);
    const Bytes payload = frame.rest();
    Operation* receive = find_posted(peer, envelope);
    if (!receive) {
        keep_unexpected(peer, envelope, payload.size(), Unexpected::Form::payload, payload);
    } else if (takes_whole(peer.endpoint, *receive, payload.size())) {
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
    if (session.is_inside_message()) violation("a message began inside another");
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
