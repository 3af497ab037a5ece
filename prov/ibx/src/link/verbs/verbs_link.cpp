#include "link/verbs/verbs_link.h"

#include <algorithm>

#include "support/failure.h"
#include "support/net/interfaces.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kMostConnectsInFlight = 64;
constexpr Duration kConnectRound = std::chrono::milliseconds(50); // for the next 64 in the queue
constexpr size_t kSweptAtOnce = 128;

} // namespace

// An adapter does not serve the loopback addresses, but it can reach its own.
void require_within_reach(const Address& remote) {
    if (!remote.is_loopback() || means_here(remote) || remote.same_host(host_address())) return;
    fail(FI_EHOSTUNREACH,
         "it is on another host or in another network namespace, and uses no RDMA adapter; "
         "run ibx_info --check there");
}

VerbsLink::VerbsLink(std::shared_ptr<Adapter> adapter, const Settings& settings, Frontend& frontend)
    : shared_(std::move(adapter), settings), frontend_(frontend) {
    try {
        for (const int fd : {shared_.cq.fd(), shared_.wake_event.fd()}) frontend_.wake_set.add(fd);
        for (const int fd : {shared_.channel->fd(), shared_.adapter->event_fd(), shared_.service_event.fd()})
            frontend_.service_set.add(fd);
        shared_.port_down = query_port(shared_.adapter->context(), port().number).state != IBV_PORT_ACTIVE;
    } catch (...) {
        unwatch();
        throw;
    }
    inbox_.arrival = &shared_.service_event;
    shared_.adapter->subscribe(inbox_);
}

VerbsLink::~VerbsLink() {
    shared_.adapter->unsubscribe(inbox_);
    for (VerbsConnection& connection : work().alive) connection.close();
    for (VerbsConnection& connection : work().draining) connection.destroy_qp();
    delete_all(work().closed);
    unwatch();
}

// The adapter and the rdma_cm channel can outlive the link.
void VerbsLink::unwatch() noexcept {
    frontend_.service_set.remove(shared_.channel->fd());
    if (shared_.fatal_error) return;
    frontend_.wake_set.remove(shared_.cq.fd());
    frontend_.service_set.remove(shared_.adapter->event_fd());
}

QpHandle VerbsLink::connect(const Address& local, const Address& remote, Bytes greeting,
                            const Preamble& preamble) {
    const auto [source, destination] = ends_for(local, remote);
    QpHandle connection = create(source, destination);
    connection->queue_connect(greeting, preamble);
    start_queued_connects();
    if (!work().undialled.empty() && next_connect_round_ == kNever) shared_.service_event.signal();
    return connection;
}

QpHandle VerbsLink::accept(Request& request, Bytes greeting, const Preamble& preamble) {
    assert(request.kind() == LinkKind::verbs);
    QpHandle connection = create(request.local_address(), request.remote_address());
    connection->accept(static_cast<VerbsRequest&>(request), greeting, preamble);
    return connection;
}

// Latency depends on two cases, an empty CQ and a single data frame, so both are handled here.
[[gnu::noinline]] std::span<const LinkEvent> VerbsLink::poll() noexcept {
    if (work().has_work_for_poll()) [[unlikely]]
        return handle({});
    const int count = shared_.cq.poll();
    if (count == 0) return {};
    if (count != 1) return handle(shared_.cq.polled(count));
    const std::span<const ibv_wc> one = shared_.cq.polled(1);
    VerbsConnection* connection = shared_.qps.find_recent(one[0].qp_num);
    shared_.events.clear();
    if (!connection || !connection->take_data_frame(one[0])) return handle(one);
    ++shared_.counts.completions;
    if (work().after_poll) [[unlikely]]
        return progress_after_frame();
    return shared_.events.first();
}

[[gnu::noinline]] std::span<const LinkEvent> VerbsLink::progress_after_frame() noexcept {
    progress_connections();
    return report_batch();
}

void VerbsLink::arm() noexcept {
    shared_.wake_event.arm();
    if (!shared_.fatal_error && !shared_.cq.arm()) shared_.wake_event.signal();
}

TimePoint VerbsLink::service(TimePoint now) noexcept {
    shared_.service_event.clear();
    shared_.adapter->cache().service();
    handle_adapter_events();
    if (shared_.cq.unreadable()) fail_link("its completion queue cannot be read");
    while (const std::optional<CmEvent> event = shared_.channel->next()) {
        if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) fail_link("it was removed", true);
        if (event->context) static_cast<VerbsConnection*>(event->context)->on_cm_event(*event);
    }
    pace_connects(now);
    while (!work().unsignalled.empty()) work().unsignalled.pop_front().flush_transfers();
    if (now >= next_sweep_) start_sweep(now);
    if (now >= next_slice_) sweep_slice(now);
    // The caller may still be reading frames in spent buffers, so only the next poll reposts them.
    work().before_poll = true;
    if (shared_.srq) shared_.srq->arm_limit(shared_.qps.size(), shared_.window);
    return std::min({next_sweep_, next_slice_, next_connect_round_});
}

void VerbsLink::report(Statistics& statistics) const {
    const SendPath& path = shared_.send_path;
    const unsigned unretired = shared_.cq.send_budget() - path.budget_left;
    statistics.add("verbs_work_requests", path.counts.retired + unretired);
    statistics.add("verbs_signalled", path.counts.signalled);
    statistics.add("verbs_doorbells", path.counts.doorbells);
    const DataPath::Posting posting = shared_.cq.path().posting();
    statistics.add("verbs_extended_doorbells",
                   posting == DataPath::Posting::extended ? path.counts.doorbells : 0);
    statistics.add("verbs_mlx5_doorbells", posting == DataPath::Posting::mlx5 ? path.counts.doorbells : 0);
    statistics.add("verbs_cq_entries", shared_.counts.completions);
    statistics.add("verbs_noops", shared_.counts.noops);
    statistics.add("verbs_probes", shared_.counts.probes);
    statistics.add("verbs_credit_waits", shared_.counts.credit_waits);
    statistics.add("verbs_slot_waits", shared_.counts.slot_waits);
    statistics.add("verbs_budget_waits", shared_.counts.budget_waits);
    statistics.add("verbs_buffer_waits", shared_.counts.buffer_waits);
    statistics.add("verbs_shared_receives", shared_.srq ? shared_.srq->size() : 0);
    shared_.channel->report(statistics);
    path.buffers.report(statistics);
    shared_.receive_buffers.report(statistics);
    shared_.adapter->cache().report(statistics);
}

void VerbsLink::require_working() const {
    if (shared_.fatal_error)
        fail(FI_ENODEV, port().device, " has stopped working because ", shared_.fatal_error);
}

// The link owns it, and frees it after close().
QpHandle VerbsLink::create(const Address& local, const Address& remote) {
    require_working();
    return QpHandle(new VerbsConnection(shared_, local, remote));
}

std::pair<Address, Address> VerbsLink::ends_for(const Address& local, const Address& remote) const {
    const bool own_host = remote.is_loopback() || means_here(remote);
    const Address source = source_for(local, remote).with_port(local.port());
    return {source, own_host ? source.with_port(remote.port()) : remote.with_scope_of(source)};
}

Address VerbsLink::source_for(const Address& local, const Address& remote) const {
    const auto suits = [&](const Address& source) {
        return source.family() == remote.family() && source.is_link_local() == remote.is_link_local();
    };
    const std::vector<Address>& own = port().addresses;
    for (const Address& source : own) {
        if (source.same_host(local) && suits(source)) return source;
    }
    if (suits(local) && !local.is_any() && !local.is_loopback()) return local.with_port(0);
    for (const Address& source : own) {
        if (suits(source)) return source;
    }
    for (const Address& source : own) {
        if (source.family() == remote.family()) return source;
    }
    fail(FI_EHOSTUNREACH, port().device, " has no ", remote.family() == AF_INET ? "IPv4" : "IPv6",
         " address to reach ", remote, " from; give its network interface one");
}

void VerbsLink::start_queued_connects() noexcept {
    while (work().connects_in_flight < kMostConnectsInFlight && !work().undialled.empty()) {
        work().undialled.front().start_connect();
    }
}

// Peers that are stopped or gone must not keep the connects to others waiting.
void VerbsLink::pace_connects(TimePoint now) noexcept {
    if (now >= next_connect_round_) {
        next_connect_round_ = kNever;
        for (VerbsConnection& connection : work().dialling) connection.yield_connect_slot();
    }
    start_queued_connects();
    next_connect_round_ =
        work().undialled.empty() ? kNever : std::min(next_connect_round_, now + kConnectRound);
}

// Handles these completions, and polls for more until there are events or the CQ is empty.
[[gnu::noinline, gnu::flatten]] std::span<const LinkEvent> VerbsLink::handle(
    std::span<const ibv_wc> completions) noexcept {
    shared_.events.clear();
    for (;; completions = {}) {
        if (completions.empty()) {
            if (work().before_poll) run_deferred_work();
            completions = shared_.cq.take();
            if (completions.empty() && !work().after_poll) return {};
        }
        if (!completions.empty()) shared_.cq.note_batch(completions.size());
        shared_.counts.completions += completions.size();
        for (const ibv_wc& completion : completions) {
            VerbsConnection* connection = shared_.qps.find(completion.qp_num);
            if (!connection) [[unlikely]] {
                shared_.drop_orphan(completion);
            } else if (!connection->take_data_frame(completion)) {
                connection->on_other_completion(completion);
            }
        }
        if (work().after_poll) progress_connections();
        if (!shared_.events.empty()) return report_batch();
    }
}

[[gnu::noinline]] void VerbsLink::run_deferred_work() noexcept {
    work().before_poll = shared_.cq.has_backlog();
    if (work().doorbell_holder) work().doorbell_holder->ring();
    if (shared_.srq) shared_.srq->repost();
    while (!work().reposting.empty()) work().reposting.pop_front().repost_receives();
    while (!work().replied.empty()) work().replied.pop_front().finish_connect();
    if (!work().closed.empty()) delete_all(work().closed);
}

void VerbsLink::progress_connections() noexcept {
    WorkLists& lists = work();
    while (shared_.events.has_room()) {
        if (!lists.scheduled.empty()) {
            lists.scheduled.pop_front().progress();
        } else if (!lists.starved.empty() && shared_.send_path.replenished) {
            lists.starved.pop_front().progress();
        } else if (lists.halted.empty() || shared_.cq.has_backlog()) {
            lists.after_poll = !lists.halted.empty();
            return;
        } else {
            lists.halted.front().report_down();
        }
    }
}

[[gnu::noinline]] void VerbsLink::handle_adapter_events() noexcept {
    while (const std::optional<AdapterEvent> event = shared_.adapter->next_event(inbox_)) {
        const bool of_own_srq = shared_.srq && event->queue == shared_.srq->get();
        switch (event->type) {
            case IBV_EVENT_SRQ_LIMIT_REACHED:
                if (of_own_srq) shared_.srq->grow(shared_.qps.size(), shared_.window);
                break;
            case IBV_EVENT_PORT_ERR:
            case IBV_EVENT_PORT_ACTIVE:
                on_port_change(event->type == IBV_EVENT_PORT_ERR);
                break;
            case IBV_EVENT_CQ_ERR:
                if (event->queue == shared_.cq.get()) fail_link("its completion queue failed");
                break;
            case IBV_EVENT_SRQ_ERR:
                if (of_own_srq) fail_link("its shared receive queue failed");
                break;
            case IBV_EVENT_DEVICE_FATAL:
                fail_link("it failed or was removed", true);
                break;
            default:
                if (VerbsConnection* connection = shared_.qps.find(event->qp_num)) {
                    connection->on_qp_event(event->type);
                } else if (event->type == IBV_EVENT_QP_LAST_WQE_REACHED) {
                    end_drain(event->qp_num);
                }
        }
    }
}

// The events come in about the order of the list.
void VerbsLink::end_drain(uint32_t qp_num) noexcept {
    for (VerbsConnection& connection : work().draining) {
        if (connection.draining_qp() == qp_num) return connection.destroy_qp();
    }
}

// Connections outlast an outage that is shorter than the adapter's retries.
void VerbsLink::on_port_change(bool down) noexcept {
    if (std::exchange(shared_.port_down, down) == down) return;
    if (!down) return;
    for (VerbsConnection& connection : work().alive) connection.probe();
}

// Fails every connection. A removed adapter's descriptors stay readable for ever, so they are no longer
// watched.
void VerbsLink::fail_link(const char* why, bool adapter_lost) noexcept {
    shared_.adapter_lost |= adapter_lost;
    if (shared_.fatal_error) return;
    shared_.fatal_error = why;
    shared_.service_event.signal();
    frontend_.wake_set.remove(shared_.cq.fd());
    frontend_.service_set.remove(shared_.adapter->event_fd());
    for (VerbsConnection& connection : work().alive) {
        connection.go_down(FI_ENODEV, port().device, " has stopped working because ", why);
    }
}

// What is left of the last sweep goes first, so that a late call never delays a timeout.
void VerbsLink::start_sweep(TimePoint now) noexcept {
    const bool first = next_sweep_ == TimePoint();
    next_sweep_ = now + shared_.timeouts.sweep;
    if (first) return;
    for (VerbsConnection& connection : work().draining) {
        if (connection.has_drained_too_long()) connection.destroy_qp();
    }
    while (work().next_to_sweep) sweep_slice(now);
    work().next_to_sweep = work().alive.first();
    next_slice_ = now;
}

// Probing thousands of idle peers at once would stall the application, which waits for the same lock. So a
// sweep is spread over half of its period.
void VerbsLink::sweep_slice(TimePoint now) noexcept {
    VerbsConnection*& next = work().next_to_sweep;
    for (size_t left = kSweptAtOnce; left > 0 && next; --left)
        std::exchange(next, work().alive.after(*next))->keep_alive();
    const int64_t slices = shared_.qps.size() / kSweptAtOnce + 1;
    next_slice_ = next ? now + shared_.timeouts.sweep / (2 * slices) : kNever;
}

} // namespace ibx::verbs
