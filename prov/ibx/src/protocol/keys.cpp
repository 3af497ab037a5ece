#include "protocol/keys.h"

#include "session/rma/ordering.h"

namespace ibx {
namespace {

using wire::Key;

RemoteKeys& keys_of(Peer& peer) {
    std::unique_ptr<RemoteKeys>& keys = peer.session.flow.keys;
    if (!keys) keys = std::make_unique<RemoteKeys>();
    return *keys;
}

// The peer asks again with its next request.
Key nothing_for(uint64_t key) { return {.header = {wire::Type::key}, .key = key}; }

// A write that the target serves survives any break, so it stays served where a one-sided one would not.
Key terms_for(Peer& peer, uint64_t key) {
    const PeerTable& table = peer.table;
    Connection& connection = *peer.session.connection;
    Key answer = nothing_for(key);
    Region* region = table.regions.find(key);
    if (!region || !region->auth_key.admits(table.gate.key()) || table.lingers) return answer;
    answer.header.detail = Key::kExists;
    region->is_known = true;
    peer.session.flow.keys->note_told(key);

    if (!connection.traits.learns_keys) return answer; // this side uses the proxy, and the peer does not
    const bool may_read = region->rights & FI_REMOTE_READ;
    const bool may_write = (region->rights & FI_REMOTE_WRITE) && connection.resumes_writes();
    const auto loan =
        may_read || may_write ? table.regions.lend(*region, *connection.device->cache) : std::nullopt;
    if (!loan) return answer;
    const Counters& counters = table.reporter.counters;
    answer.header.detail |=
        (may_read ? Key::kMayRead : 0) | (may_write ? Key::kMayWrite : 0) |
        (counters.remote_read ? Key::kCountsReads : 0) |
        (counters.remote_write || !region->write_counters.empty() ? Key::kCountsWrites : 0);
    answer.region = region->serial;
    answer.base = region->base;
    answer.size = region->size;
    answer.iova = loan->iova;
    answer.adapter_key = loan->keys.remote;
    answer.serial = loan->keys.serial;
    return answer;
}

// The answer is made as it leaves, so it is never older than one that has gone before.
bool send_key(Operation& answer) {
    const bool is_put_off = answer.status != wire::Status::ok;
    if (!answer.peer->session.send(is_put_off ? nothing_for(answer.data)
                                              : terms_for(*answer.peer, answer.data)))
        return false;
    finish(answer);
    return true;
}

void tell_key(Peer& peer, uint64_t key, bool put_off = false) {
    keys_of(peer);
    Operation& answer = take_for_peer(peer, Role::answer, 0);
    answer.data = key;
    if (put_off) answer.status = wire::Status::cancelled;
    reply(answer, send_key);
}

// A region that a peer may only read, and reads whole, is most likely the buffer of one large message.
bool may_be_used_once(Region& region, uint64_t length) {
    return !(region.rights & FI_REMOTE_WRITE) && length == region.size &&
           !region.was_read_whole.exchange(true);
}

// Whether an adapter can have carried out the writes, as far as an open region shows. `region` has their key.
bool may_have_been_written(const Regions& regions, const Region& region, const wire::RmaDone& done) {
    if (regions.mode().one_sided && (region.key & Regions::kHasAdapterKey) && done.region == 0)
        return (region.rights & FI_REMOTE_WRITE) && done.length <= region.size;
    if (region.serial != done.region) return true; // they went to an earlier one
    return region.was_lent && !region.auth_key && (region.rights & FI_REMOTE_WRITE) &&
           done.length <= region.size;
}

} // namespace

[[gnu::noinline]] void ask_for_key(const Operation& request) noexcept try {
    Peer& peer = *request.peer;
    if (request.length == 0 || has_adapter_keys(request)) return;
    const uint64_t key = request.targets.front().key;
    uint32_t& served_until_asking = keys_of(peer).entry_for(key).served_until_asking;
    if (served_until_asking > 0) {
        --served_until_asking;
    } else if (peer.session.send(wire::AskKey{{wire::Type::ask_key}, key, request.length}, {.more = true})) {
        served_until_asking = RemoteKeys::kServedBetweenAsking;
    }
} catch (const std::bad_alloc&) { // the next request asks
}

void recall_key(PeerTable& table, uint64_t key) noexcept try {
    for (Peer& peer : table.all) {
        const Flow& flow = peer.session.flow;
        const bool is_ending =
            table.closing || flow.asked_to_disconnect || flow.agreed_to_disconnect || flow.peer_is_closing;
        if (flow.keys && flow.keys->forget_told(key) && !is_ending) tell_key(peer, key);
    }
} catch (const std::exception&) { // the adapter tells the others
}

[[gnu::noinline]] void on_ask_key(Peer& peer, FrameReader frame) {
    const auto key = frame.take<uint64_t>();
    const auto length = frame.take<uint64_t>();
    Region* region = peer.table.regions.find(key);
    tell_key(peer, key, region && may_be_used_once(*region, length));
}

[[gnu::noinline]] void on_key(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto word = [&] { return frame.take<uint64_t>(); };
    const Key terms{
        header, word(), word(), word(), word(), word(), frame.take<uint32_t>(), frame.take<uint32_t>()};
    keys_of(peer).learn(terms);
    // What is in flight under the old terms may be refused and served, so nothing under the new may pass it.
    Flow& flow = peer.session.flow;
    if (flow.pipeline >= Pipeline::one_sided_writes && flow.pipeline_key == terms.key)
        flow.pipeline = Pipeline::closed;
}

// The region may have closed since. Its counters have then gone, but those of the endpoint still count.
[[gnu::noinline]] void on_rma_done(Peer& peer, const wire::Header& header, FrameReader frame) {
    const auto word = [&] { return frame.take<uint64_t>(); };
    const wire::RmaDone done{header, word(), word(), word(), word(), word()};
    PeerTable& table = peer.table;
    const bool reads = header.detail != 0;
    const bool has_data = header.flags & wire::kHasData;
    const bool has_adapter_keys = table.regions.has_lent() || table.regions.mode().one_sided;
    if (!has_adapter_keys || !peer.session.connection->traits.learns_keys)
        violation("a peer reports RMA that no adapter key allows");
    if (done.count > (has_data ? 1 : wire::RmaDone::kMostCounted) || (has_data && (reads || table.is_msg)))
        violation("a report of RMA is malformed");
    const Region* region = table.regions.find(done.key);
    if (region && !reads && done.count > 0 && !may_have_been_written(table.regions, *region, done))
        violation("a peer reports a write that its region does not allow");
    if (region && !reads && region->is_of_device()) table.gpu.flush(*region);

    if (has_data && done.count > 0 && table.reporter.receive_queue) {
        push_from(
            peer,
            {.flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, .len = done.length, .data = done.data});
    }
    const bool counts_on_region = !reads && region && region->serial == done.region;
    const Target target{.key = done.key};
    Counter* counter = reads ? table.reporter.counters.remote_read : table.reporter.counters.remote_write;
    for (uint64_t left = done.count; left > 0; --left) {
        if (counts_on_region) count_write(table.regions, {&target, 1});
        if (counter) counter->count(true);
    }
}

} // namespace ibx
