#include <algorithm>

#include "link/port_choice.h"
#include "link/verbs/connection.h"
#include "link/verbs/ports.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/net/interfaces.h"

// The verbs Driver, Device and Link. A link owns one worker's connections on one adapter port. It polls their
// CQ, and hands them rdma_cm events, adapter events and keepalive ticks.
namespace ibx::verbs {
namespace {

constexpr unsigned kMostConnectsInFlight = 64;
constexpr Duration kConnectRound = std::chrono::milliseconds(50); // for the next 64 in the queue

class VerbsLink final : public Link {
public:
    VerbsLink(std::shared_ptr<Adapter> adapter, const Settings& settings)
        : shared_(std::move(adapter), settings) {
        wake_set_.add(shared_.cq.fd());
        wake_set_.add(shared_.wake_event.fd());
        service_set_.add(shared_.channel->fd());
        service_set_.add(shared_.adapter->event_fd());
        service_set_.add(shared_.service_event.fd());
        inbox_.arrival = &shared_.service_event;
        shared_.adapter->subscribe(inbox_);
    }

    ~VerbsLink() override {
        shared_.adapter->unsubscribe(inbox_);
        for (VerbsConnection& connection : work().alive) connection.close();
        delete_all(work().closed);
    }

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        // The adapter does not serve the loopback addresses, but it can reach its own.
        const bool own_host =
            means_here(remote) || (remote.is_loopback() && remote.same_host(host_address()));
        if (remote.is_loopback() && !own_host) {
            fail(FI_EHOSTUNREACH,
                 "it is on another host or in another network namespace, and uses no RDMA adapter; "
                 "run ibx_info --check there");
        }
        const Address source = source_for(local, remote).with_port(local.port());
        VerbsConnection* connection =
            create(source, own_host ? source.with_port(remote.port()) : remote.with_scope_of(source));
        connection->queue_connect(greeting);
        start_queued_connects();
        if (!work().undialled.empty() && next_connect_round_ == kNever) shared_.service_event.signal();
        return ConnectionHandle(connection);
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        if (request->kind() != LinkKind::verbs) fail(FI_EINVAL, "the request did not come through verbs");
        VerbsConnection* connection = create(request->local_address(), request->remote_address());
        ConnectionHandle handle(connection);
        connection->accept(static_cast<VerbsRequest&>(*request), greeting);
        return handle;
    }

    // Latency depends on two cases, an empty CQ and a single data frame, so both are handled here.
    std::span<const LinkEvent> poll() noexcept override {
        if (work().before_poll || work().after_poll) [[unlikely]] {
            return handle({});
        }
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

    void arm() noexcept override {
        shared_.wake_event.arm();
        if (!shared_.fatal_error && !shared_.cq.arm()) shared_.wake_event.signal();
    }

    int wake_fd() const override { return wake_set_.fd(); }

    TimePoint service(TimePoint now) noexcept override {
        shared_.service_event.clear();
        shared_.adapter->cache().service();
        handle_adapter_events();
        if (shared_.cq.unreadable()) fail_link("its completion queue cannot be read");
        while (const std::optional<CmEvent> event = shared_.channel->next()) {
            if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) fail_link("it was removed");
            if (event->context) static_cast<VerbsConnection*>(event->context)->on_cm_event(*event);
        }
        pace_connects(now);
        while (!work().unsignalled.empty()) work().unsignalled.pop_front().flush_transfers();
        if (now >= next_sweep_) sweep(now);
        // The caller may still be reading frames in spent buffers, so only the next poll reposts them.
        work().before_poll = true;
        if (shared_.srq) shared_.srq->arm_limit();
        return std::min(next_sweep_, next_connect_round_);
    }

    int service_fd() const override { return service_set_.fd(); }

    void report(Statistics& statistics) const override {
        const SendPath& path = shared_.send_path;
        const unsigned unretired = shared_.cq.send_budget() - path.budget_left;
        statistics.add("verbs_work_requests", path.counts.retired + unretired);
        statistics.add("verbs_signalled", path.counts.signalled);
        statistics.add("verbs_doorbells", path.counts.doorbells);
        statistics.add("verbs_cq_entries", shared_.counts.completions);
        statistics.add("verbs_noops", shared_.counts.noops);
        statistics.add("verbs_probes", shared_.counts.probes);
        statistics.add("verbs_credit_waits", shared_.counts.credit_waits);
        statistics.add("verbs_slot_waits", shared_.counts.slot_waits);
        statistics.add("verbs_budget_waits", shared_.counts.budget_waits);
        statistics.add("verbs_buffer_waits", shared_.counts.buffer_waits);
        statistics.add("verbs_shared_receives", shared_.srq ? shared_.srq->size() : 0);
        path.buffers.report(statistics);
        shared_.receive_buffers.report(statistics);
        shared_.adapter->cache().report(statistics);
    }

private:
    WorkLists& work() { return shared_.work; }
    const Port& port() const { return shared_.adapter->port(); }

    // The link owns it, and frees it after close().
    VerbsConnection* create(const Address& local, const Address& remote) {
        if (shared_.fatal_error) {
            fail(FI_ENODEV, port().device, " has stopped working because ", shared_.fatal_error,
                 "; close the domain and open another");
        }
        return new VerbsConnection(shared_, local, remote);
    }

    Address source_for(const Address& local, const Address& remote) const {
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

    void start_queued_connects() noexcept {
        while (work().connects_in_flight < kMostConnectsInFlight && !work().undialled.empty()) {
            work().undialled.front().start_connect();
        }
    }

    // Peers that are stopped or gone must not keep the connects to others waiting.
    void pace_connects(TimePoint now) noexcept {
        if (now >= next_connect_round_) {
            next_connect_round_ = kNever;
            for (VerbsConnection& connection : work().dialling) connection.yield_connect_slot();
        }
        start_queued_connects();
        next_connect_round_ =
            work().undialled.empty() ? kNever : std::min(next_connect_round_, now + kConnectRound);
    }

    // Handles these completions, and polls for more until there are events or the CQ is empty.
    [[gnu::noinline, gnu::flatten]] std::span<const LinkEvent> handle(
        std::span<const ibv_wc> completions) noexcept {
        shared_.events.clear();
        for (;; completions = {}) {
            if (completions.empty()) {
                if (work().before_poll) run_deferred_work();
                completions = shared_.cq.take();
                if (completions.empty() && !work().after_poll) return {};
            }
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
            if (!shared_.events.empty()) return shared_.events.all();
        }
    }

    [[gnu::noinline]] void run_deferred_work() noexcept {
        work().before_poll = shared_.cq.has_backlog();
        if (work().doorbell_holder) work().doorbell_holder->ring();
        if (shared_.srq) shared_.srq->repost();
        while (!work().reposting.empty()) work().reposting.pop_front().repost_receives();
        while (!work().replied.empty()) work().replied.pop_front().finish_connect();
        if (!work().closed.empty()) delete_all(work().closed);
    }

    [[gnu::noinline]] std::span<const LinkEvent> progress_after_frame() noexcept {
        progress_connections();
        return shared_.events.all();
    }

    void progress_connections() noexcept {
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
                if (shared_.send_path.iwarp) handle_adapter_events();
                lists.halted.front().report_down();
            }
        }
    }

    [[gnu::noinline]] void handle_adapter_events() noexcept {
        while (const std::optional<AdapterEvent> event = shared_.adapter->next_event(inbox_)) {
            const bool of_own_srq = shared_.srq && event->queue == shared_.srq->get();
            switch (event->type) {
                case IBV_EVENT_SRQ_LIMIT_REACHED:
                    if (of_own_srq) shared_.srq->grow(shared_.qps.size() * shared_.window);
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
                    fail_link("it failed or was removed");
                    break;
                default:
                    if (VerbsConnection* connection = shared_.qps.find(event->qp_num)) {
                        connection->on_qp_event(event->type);
                    }
            }
        }
    }

    // Connections outlast an outage that is shorter than the adapter's retries.
    void on_port_change(bool down) noexcept {
        if (std::exchange(shared_.port_down, down) == down) return;
        log::warning("port ", port().number, " of ", port().device, down ? " is down" : " is up again");
        if (!down) return;
        for (VerbsConnection& connection : work().alive) connection.probe();
    }

    // Fails every connection. A removed adapter's descriptors stay readable for ever, so they are no longer
    // watched.
    void fail_link(const char* why) noexcept {
        if (shared_.fatal_error) return;
        shared_.fatal_error = why;
        wake_set_.remove(shared_.cq.fd());
        service_set_.remove(shared_.adapter->event_fd());
        for (VerbsConnection& connection : work().alive) {
            connection.go_down(FI_ENODEV, port().device, " has stopped working because ", why);
        }
    }

    void sweep(TimePoint now) noexcept {
        const bool first = next_sweep_ == TimePoint();
        next_sweep_ = now + shared_.timeouts.sweep;
        if (first) return;
        for (VerbsConnection& connection : work().alive) connection.keep_alive();
    }

    Resources shared_;
    EventInbox inbox_;
    FdSet wake_set_;
    FdSet service_set_;
    TimePoint next_sweep_{};
    TimePoint next_connect_round_ = kNever;
};

class VerbsDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings& settings) const override {
        return select_ports(find_ports(), settings.devices);
    }

    Device open(const Port& port, const Settings& settings) const override {
        const auto adapter = std::make_shared<Adapter>(port, settings);
        return {{.kind = LinkKind::verbs},
                [=] { return std::make_unique<VerbsLink>(adapter, settings); },
                &adapter->cache()};
    }

    std::unique_ptr<Listener> listen(const Address& address, const Settings& settings) const override {
        return listen_on(address, settings);
    }
};

} // namespace
} // namespace ibx::verbs

const ibx::Driver& ibx::verbs_driver() {
    static constexpr verbs::VerbsDriver driver;
    return driver;
}
