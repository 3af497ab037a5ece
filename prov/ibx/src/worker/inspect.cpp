#include "worker/inspect.h"

#include "support/text.h"

namespace ibx {
namespace {

constexpr size_t kMostLines = 50; // for each list

constexpr const char* kLinkNames[] = {"self", "shm", "verbs", "proxy"};
constexpr const char* kStateNames[] = {"idle",      "dialling", "backing_off", "accepting",
                                       "connected", "leaving",  "ended"};
constexpr const char* kPressureNames[] = {"none", "envelopes_only", "refuse_sends"};
constexpr const char* kRoleNames[] = {"send",    "write",        "read",        "atomic",
                                      "receive", "peer's write", "peer's read", "answer"};

const char* what_it_awaits(const Operation& operation) {
    switch (operation.step) {
        case Step::begin:
            return "its turn to be sent";
        case Step::await_ack:
            return "the peer's ack";
        case Step::await_confirmation:
            return "the link's confirmation";
        case Step::await_tail:
        case Step::await_source:
            return "the peer's data";
        case Step::await_sink:
            return operation.awaits_grant && operation.role == Role::send
                       ? "the peer to post a matching receive"
                       : "the peer to take the data";
        case Step::await_transfer:
            return "the link's transfer";
        default:
            return "room on the link";
    }
}

std::string age(const Endpoint& endpoint, uint32_t since) {
    return concat(" waited=", endpoint.engine.age_in_seconds() - since, "s");
}

void list(std::string& text, const auto& items, auto line_for) {
    size_t count = 0;
    for (const auto& item : items) {
        if (++count <= kMostLines) text += concat("    ", line_for(item), "\n");
    }
    if (count > kMostLines) text += concat("    ... and ", count - kMostLines, " more\n");
}

std::string source_name(const Peer* peer) { return peer ? peer->name.text() : "any"; }

void dump_peer(std::string& text, const Peer& peer) {
    text += concat("  peer ", peer.name, " state=", kStateNames[size_t(peer.state)]);
    if (peer.address != FI_ADDR_NOTAVAIL) text += concat(" fi_addr=", peer.address);
    if (peer.connection) {
        text += concat(" link=", kLinkNames[size_t(peer.connection->traits.kind)], " ",
                       peer.connection->describe());
    }
    text += concat(" queued=", peer.queued, " unfinished=", peer.unfinished,
                   " pushback=", kPressureNames[size_t(peer.session.pressure_heard)], "\n");
    for (const auto* queue :
         {&peer.requests, &peer.replies, &peer.unacknowledged, &peer.unconfirmed, &peer.waiting}) {
        list(text, *queue, [](const Operation& operation) {
            const std::string tag = operation.flags & FI_TAGGED ? " tag=" + hex(operation.tag) : "";
            return concat(kRoleNames[size_t(operation.role)], tag, " length=", operation.length,
                          " waits for ", what_it_awaits(operation));
        });
    }
}

std::string describe_unexpected(const Endpoint& endpoint, const Unexpected& message, const char* kind) {
    return concat(kind, " message from=", message.peer->name,
                  message.flags & wire::kTagged ? " tag=" + hex(message.tag) : "", " length=", message.length,
                  age(endpoint, message.arrival));
}

} // namespace

Statistics gather_statistics(const Endpoint& endpoint) {
    constexpr const char* kFrameNames[] = {"self_frames", "shm_frames", "verbs_frames", "proxy_frames"};
    const EndpointCounts& counts = endpoint.counts;
    Statistics statistics;
    for (const LinkKind kind : {LinkKind::verbs, LinkKind::shm, LinkKind::proxy, LinkKind::self}) {
        statistics.add(kFrameNames[size_t(kind)], counts.frames[size_t(kind)]);
    }
    statistics.add("peers", 0);
    for (const Peer& peer : endpoint.peers) {
        statistics.add("peers", 1);
        if (peer.connection)
            statistics.add(kFrameNames[size_t(peer.connection->traits.kind)], peer.session.frames());
    }
    const std::pair<const char*, uint64_t> others[] = {
        {"eager_sends", counts.eager_sends},
        {"rendezvous_sends", counts.rendezvous_sends},
        {"copied_bytes", counts.copied_bytes},
        {"direct_bytes", counts.direct_bytes},
        {"one_sided_ops", counts.one_sided_ops},
        {"served_rma_ops", counts.served_rma_ops},
        {"served_atomics", counts.served_atomics},
        {"queued_ops", counts.queued_ops},
        {"refused_ops", counts.refused_ops},
        {"connections", counts.connections},
        {"connect_retries", counts.connect_retries},
        {"peers_lost", counts.peers_lost},
        {"unexpected_messages", endpoint.unexpected_count},
        {"unexpected_bytes", endpoint.unexpected_bytes},
    };
    for (const auto& [name, value] : others) statistics.add(name, value);
    endpoint.engine.report(statistics);
    return statistics;
}

std::string dump(const Endpoint& endpoint) {
    std::string text =
        concat("endpoint ", endpoint.name, " type=", endpoint.connected_type ? "FI_EP_MSG" : "FI_EP_RDM",
               " device=", endpoint.engine.port.device, "\n");
    for (const Peer& peer : endpoint.peers) dump_peer(text, peer);
    text += concat("  matching unexpected_messages=", endpoint.unexpected_count,
                   " unexpected_bytes=", endpoint.unexpected_bytes, "\n");
    for (const Inbox& inbox : endpoint.inboxes) {
        std::vector<const Operation*> posted;
        inbox.posted.for_each([&](const Operation& receive) { posted.push_back(&receive); });
        list(text, posted, [&](const Operation* receive) {
            const std::string tag = receive->flags & FI_TAGGED
                                        ? concat(" tag=", hex(receive->tag), " ignore=", hex(receive->ignore))
                                        : "";
            return concat("posted receive from=", source_name(receive->peer), tag,
                          " length=", receive->buffer.size(), age(endpoint, receive->posted_at));
        });
        list(text, inbox.unexpected.arrivals(), [&](const Unexpected& message) {
            return describe_unexpected(endpoint, message,
                                       message.form == Unexpected::Form::lost ? "lost" : "unexpected");
        });
    }
    list(text, endpoint.claimed,
         [&](const auto& claim) { return describe_unexpected(endpoint, *claim.second, "claimed"); });
    return text;
}

} // namespace ibx
