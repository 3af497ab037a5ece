#include "worker/inspect.h"

#include "session/dormancy.h"
#include "support/text.h"
#include "worker/worker.h"

namespace ibx {
namespace {

constexpr size_t kMaxLines = 50; // for each list
constexpr size_t kMaxSettledPeers = 1000;

constexpr const char* kStateNames[] = {"idle",      "dialling", "backing_off", "accepting",
                                       "connected", "leaving",  "ended"};
constexpr const char* kBackpressureNames[] = {"none", "envelopes_only", "refuse_sends"};
constexpr const char* kRoleNames[] = {"send",    "write",        "read",        "atomic",
                                      "receive", "peer's write", "peer's read", "answer"};

const char* what_it_awaits(const Operation& operation) {
    const Step step = operation.step;
    if (step == Step::begin && operation.peer->session.flow.intake_heard == Intake::pending)
        return "the peer to enable its receive context";
    if (step == Step::begin) return "its turn to be sent";
    if (step == Step::await_ack) return "the peer's ack";
    if (step == Step::await_confirmation) return "the link's confirmation";
    if (step == Step::await_tail || step == Step::await_source) return "the peer's data";
    if (step == Step::await_transfer) return operation.gpu_work ? "the GPU's copy" : "the link's transfer";
    if (step != Step::await_sink) return "room on the link";
    const bool unmatched = operation.rts == Rts::open && operation.role == Role::send;
    return unmatched ? "the peer to post a matching receive" : "the peer to take the data";
}

std::string age(const Endpoint& endpoint, uint32_t since) {
    return concat(" waited=", endpoint.peers.scheduler.age_in_seconds - since, "s");
}

void list(std::string& text, const auto& items, auto line_for) {
    size_t count = 0;
    for (const auto& item : items) {
        if (++count <= kMaxLines) text += concat("    ", line_for(item), "\n");
    }
    if (count > kMaxLines) text += concat("    ... and ", count - kMaxLines, " more\n");
}

std::string source_name(const Peer* peer) { return peer ? peer->name.text() : "any"; }

void dump_peer(std::string& text, const Peer& peer) {
    const Session& session = peer.session;
    text += concat("  peer ", peer.name, " state=", kStateNames[size_t(peer.state())]);
    if (peer.address != FI_ADDR_NOTAVAIL) text += concat(" fi_addr=", peer.address);
    text += concat(" queued=", session.queued, " unfinished=", session.unfinished,
                   " pushback=", kBackpressureNames[size_t(session.flow.backpressure_heard)]);
    if (const Connection* connection = session.connection.get())
        text +=
            concat(" link=", kLinkNames[size_t(connection->traits.kind)].kind, " ", connection->describe());
    text += "\n";
    for (const auto* queue : {&session.requests, &session.replies, &session.unacknowledged,
                              &session.unconfirmed, &session.waiting}) {
        list(text, *queue, [](const Operation& operation) {
            const std::string tag = operation.flags & FI_TAGGED ? " tag=" + hex(operation.tag()) : "";
            return concat(kRoleNames[size_t(operation.role)], tag, " length=", operation.length,
                          " waits for ", what_it_awaits(operation));
        });
    }
}

void dump_peers(std::string& text, const PeerTable& table) {
    size_t settled = 0;
    for (const Peer& peer : table.all) {
        if (!is_settled(peer) || ++settled <= kMaxSettledPeers) dump_peer(text, peer);
    }
    if (settled > kMaxSettledPeers)
        text += concat("  ... and ", settled - kMaxSettledPeers, " more peers with nothing under way\n");
    if (table.dormant.size() > 0) text += concat("  dormant_peers=", table.dormant.size(), "\n");
}

std::string describe_unexpected(const Endpoint& endpoint, const Unexpected& message, const char* kind) {
    return concat(kind, " message from=", message.peer->name,
                  message.flags & wire::kTagged ? " tag=" + hex(message.tag) : "", " length=", message.length,
                  age(endpoint, message.arrival));
}

} // namespace

Statistics gather_statistics(const Endpoint& endpoint) {
    const EndpointCounts& counts = endpoint.peers.counts;
    Statistics statistics;
    for (size_t kind = 0; kind < kLinkKinds; ++kind)
        statistics.add(kLinkNames[kind].frames, counts.frames[kind]);
    statistics.add("peers", endpoint.peers.dormant.size());
    statistics.add("dormant_peers", endpoint.peers.dormant.size());
    for (const Peer& peer : endpoint.peers.all) {
        statistics.add("peers", 1);
        if (const Connection* connection = peer.session.connection.get())
            statistics.add(kLinkNames[size_t(connection->traits.kind)].frames, peer.session.flow.frames());
    }
    const std::pair<const char*, uint64_t> others[] = {
        {"eager_sends", counts.eager_sends},
        {"rendezvous_sends", counts.rendezvous_sends},
        {"copied_bytes", counts.copied_bytes},
        {"direct_bytes", counts.direct_bytes},
        {"gpu_ipc_bytes", endpoint.peers.gpu.counts.ipc_bytes},
        {"gpu_rdma_bytes", endpoint.peers.gpu.counts.rdma_bytes},
        {"gpu_staged_bytes", endpoint.peers.gpu.counts.staged_bytes},
        {"gpu_loopback_bytes", endpoint.peers.gpu.counts.loopback_bytes},
        {"one_sided_ops", counts.one_sided_ops},
        {"served_rma_ops", counts.served_rma_ops},
        {"served_atomics", counts.served_atomics},
        {"queued_ops", counts.queued_ops},
        {"refused_ops", counts.refused_ops},
        {"connections", counts.connections},
        {"connect_retries", counts.connect_retries},
        {"peers_lost", counts.peers_lost},
        {"unexpected_messages", endpoint.matcher.budget.messages()},
        {"unexpected_bytes", endpoint.matcher.budget.bytes()},
    };
    for (const auto& [name, value] : others) statistics.add(name, value);
    endpoint.peers.links.report(statistics);
    return statistics;
}

std::string dump(const Endpoint& endpoint) {
    std::string text =
        concat("endpoint ", endpoint.peers.name, " type=", endpoint.peers.is_msg ? "FI_EP_MSG" : "FI_EP_RDM",
               " device=", endpoint.peers.port.device, " worker=", endpoint.worker.number, "\n",
               endpoint.peers.links.describe());
    dump_peers(text, endpoint.peers);
    text += concat("  matching unexpected_messages=", endpoint.matcher.budget.messages(),
                   " unexpected_bytes=", endpoint.matcher.budget.bytes(), "\n");
    for (const Inbox& inbox : endpoint.matcher.inboxes) {
        std::vector<const Operation*> posted;
        inbox.posted.for_each([&](const Operation& receive) { posted.push_back(&receive); });
        list(text, posted, [&](const Operation* receive) {
            const std::string tag =
                receive->flags & FI_TAGGED
                    ? concat(" tag=", hex(receive->tag()), " ignore=", hex(receive->as_receive().ignore))
                    : "";
            return concat("posted receive from=", source_name(receive->peer), tag,
                          " length=", receive->buffer.size(), age(endpoint, receive->as_receive().posted_at));
        });
        list(text, inbox.unexpected.arrivals(), [&](const Unexpected& message) {
            return describe_unexpected(endpoint, message,
                                       message.form == Unexpected::Form::lost ? "lost" : "unexpected");
        });
    }
    list(text, endpoint.matcher.claimed,
         [&](const auto& claim) { return describe_unexpected(endpoint, *claim.second, "claimed"); });
    return text;
}

} // namespace ibx
