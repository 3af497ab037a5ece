#include "link/verbs/cm/path_cache.h"

#include <infiniband/sa.h>

#include <bit>
#include <map>
#include <mutex>

#include "link/verbs/cm/id.h"
#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::verbs {
namespace {

constexpr Duration kTrustedFor = std::chrono::seconds(10);

struct Record {
    ibv_path_record path;
    TimePoint learned;
};

struct PathCache {
    std::mutex mutex;
    std::map<PathRequest::Key, Record> records;
    // The first of a queue has a query out, and the others wait for it. Each channel has queues of its own,
    // so that no worker waits for another to read an event.
    std::map<std::pair<PathRequest::Key, const rdma_event_channel*>, List<PathRequest>> queues;
};

PathCache& cache() { return per_process<PathCache>(); }

PathRequest::Key key_of(const rdma_cm_id& id, std::optional<size_t> type_of_service) {
    using Gid = decltype(PathRequest::Key::source);
    const rdma_ib_addr& ends = id.route.addr.addr.ibaddr;
    return {std::bit_cast<Gid>(ends.sgid), std::bit_cast<Gid>(ends.dgid), ends.pkey, type_of_service};
}

// librdmacm gives a record unpacked, and the kernel takes it as it is on the wire.
ibv_path_record pack(const ibv_sa_path_rec& path) {
    const auto with_selector = [](uint8_t selector, uint8_t value) { return uint8_t(selector << 6 | value); };
    return {.dgid = path.dgid,
            .sgid = path.sgid,
            .dlid = path.dlid,
            .slid = path.slid,
            .flowlabel_hoplimit = htobe32(be32toh(path.flow_label) << 8 | path.hop_limit),
            .tclass = path.traffic_class,
            .reversible_numpath = uint8_t((path.reversible ? 0x80 : 0) | 1),
            .pkey = path.pkey,
            .qosclass_sl = htobe16(path.sl),
            .mtu = with_selector(path.mtu_selector, path.mtu),
            .rate = with_selector(path.rate_selector, path.rate),
            .packetlifetime = with_selector(path.packet_life_time_selector, path.packet_life_time)};
}

void remember(const PathRequest::Key& key, const rdma_route& route) noexcept try {
    if (route.num_paths > 0) cache().records.insert_or_assign(key, Record{pack(route.path_rec[0]), now()});
} catch (const std::bad_alloc&) { // the next connect asks again
}

// Other reasons for a reject may blame the path. For a datagram service, UNREACHABLE with a positive status
// is the peer's reject.
bool is_answer(rdma_cm_event_type type, int status) {
    if (type == RDMA_CM_EVENT_REJECTED)
        return status == kRejectedForNoListener || status == kRejectedByConsumer;
    if (type == RDMA_CM_EVENT_UNREACHABLE) return status > 0;
    return type == RDMA_CM_EVENT_CONNECT_RESPONSE || type == RDMA_CM_EVENT_ESTABLISHED;
}

} // namespace

PathRequest::PathRequest(rdma_cm_id* id, std::optional<size_t> type_of_service, int timeout_ms)
    : id_(id), channel_(id->channel), key_(key_of(*id, type_of_service)), timeout_ms_(timeout_ms) {
    const std::lock_guard lock(cache().mutex);
    if (take_cached_path()) return;
    List<PathRequest>& queue = cache().queues[{key_, channel_}];
    if (queue.empty() && !query()) {
        const int error = errno;
        cache().queues.erase({key_, channel_});
        errno = error;
        fail_from_errno("resolving a route");
    }
    queue.push_back(*this);
}

PathRequest::~PathRequest() {
    if (state_ == State::done) return;
    const std::lock_guard lock(cache().mutex);
    if (state_ == State::resolved) cache().records.erase(key_);
    leave_queue(false);
}

bool PathRequest::on_event(rdma_cm_event_type type, int status) noexcept {
    if (type == RDMA_CM_EVENT_ROUTE_RESOLVED || type == RDMA_CM_EVENT_ROUTE_ERROR) {
        const std::lock_guard lock(cache().mutex);
        const bool resolved = type == RDMA_CM_EVENT_ROUTE_RESOLVED;
        if (resolved && state_ == State::querying) remember(key_, id_->route);
        leave_queue(true);
        state_ = resolved ? State::resolved : State::done;
    } else if (is_old_ && type == RDMA_CM_EVENT_REJECTED && status == kRejectedForNoListener) {
        doubts_refusal_ = true; // so it ends unanswered, and the record is forgotten
    } else if (is_answer(type, status)) {
        state_ = State::done;
    }
    return state_ == State::done;
}

// The kernel raises ROUTE_RESOLVED itself.
bool PathRequest::take_cached_path() noexcept {
    const auto found = cache().records.find(key_);
    if (found == cache().records.end()) return false;
    ibv_path_data path{.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
                       .path = found->second.path};
    if (rdma_set_option(id_, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof path) != 0) return false;
    state_ = State::given;
    // Any live host may refuse a probe of port 0.
    is_old_ = now() >= found->second.learned + kTrustedFor && rdma_get_dst_port(id_) != 0;
    return true;
}

bool PathRequest::query() noexcept {
    state_ = State::querying;
    return rdma_resolve_route(id_, timeout_ms_) == 0;
}

// If the query was only abandoned, the next in line repeats it. If it failed, each makes its own, or the last
// would wait for one timeout after another. One that cannot even start a query is left to the connect's
// deadline.
void PathRequest::leave_queue(bool query_ended) noexcept {
    if (!linked()) return;
    unlink();
    if (state_ == State::waiting) return;
    const auto queue = cache().queues.find({key_, channel_});
    for (PathRequest& next : queue->second) {
        if (!next.take_cached_path() && next.query() && !query_ended) return;
        next.unlink();
    }
    cache().queues.erase(queue);
}

void forget_paths() noexcept try {
    const std::lock_guard lock(cache().mutex);
    cache().records.clear();
} catch (const std::bad_alloc&) { // there is no cache yet
}

} // namespace ibx::verbs
