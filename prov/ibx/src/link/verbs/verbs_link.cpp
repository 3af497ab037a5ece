#include <algorithm>

#include "link/port_choice.h"
#include "link/verbs/connection.h"
#include "link/verbs/ports.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/net/interfaces.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kMostConnectsInFlight = 64;
constexpr Duration kLongestWaitToDial = std::chrono::milliseconds(50); // for the next 64 in the queue

class VerbsLink final : public Link {
public:
    VerbsLink(std::shared_ptr<Adapter> adapter, const Settings& settings)
        : shared_(std::move(adapter), settings) {
        wake_set_.add(shared_.completions.fd());
        wake_set_.add(shared_.wake_event.fd());
        service_set_.add(shared_.channel->fd());
        service_set_.add(shared_.adapter->event_fd());
        service_set_.add(shared_.service_event.fd());
        inbox_.arrival = &shared_.service_event;
        shared_.adapter->subscribe(inbox_);
    }

    ~VerbsLink() override {
        shared_.adapter->unsubscribe(inbox_);
        for (VerbsConnection& connection : agenda().alive) connection.close();
        free_closed();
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
        connection->wait_to_dial(greeting);
        dial_waiting();
        if (!agenda().undialled.empty() && next_dial_round_ == kNever) shared_.service_event.signal();
        return ConnectionHandle(connection);
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        if (request->kind() != LinkKind::verbs) fail(FI_EINVAL, "the request did not come through verbs");
        VerbsConnection* connection = create(request->local_address(), request->remote_address());
        ConnectionHandle handle(connection);
        connection->accept(static_cast<VerbsRequest&>(*request), greeting);
        return handle;
    }

    // No completion and one data frame are the cases that latency depends on.
    std::span<const LinkEvent> poll() noexcept override {
        if (agenda().before_poll || agenda().after_poll) [[unlikely]] {
            return handle({});
        }
        const int count = shared_.completions.poll();
        if (count == 0) return {};
        if (count != 1) return handle(shared_.completions.polled(count));
        const std::span<const ibv_wc> one = shared_.completions.polled(1);
        VerbsConnection* connection = shared_.queue_pairs.find_recent(one[0].qp_num);
        shared_.events.clear();
        if (!connection || !connection->take_usual_completion(one[0])) return handle(one);
        ++shared_.counts.completions;
        if (agenda().after_poll) [[unlikely]]
            return attend_after_frame();
        return shared_.events.first();
    }

    void arm() noexcept override {
        if (!std::exchange(shared_.armed, true)) shared_.wake_event.clear();
        if (!shared_.breakdown && !shared_.completions.arm()) shared_.wake();
    }

    int wake_fd() const override { return wake_set_.fd(); }

    TimePoint service(TimePoint now) noexcept override {
        shared_.service_event.clear();
        shared_.adapter->cache().service();
        handle_adapter_events();
        if (shared_.completions.unreadable()) break_down("its completion queue cannot be read");
        while (const std::optional<CmEvent> event = shared_.channel->next()) {
            if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) break_down("it was removed");
            if (event->context) static_cast<VerbsConnection*>(event->context)->on_cm_event(*event);
        }
        pace_dialling(now);
        while (!agenda().lagging.empty()) agenda().lagging.pop_front().hurry_transfers();
        if (now >= next_sweep_) sweep(now);
        // Spent buffers may be in the batch in hand, so the next poll posts them.
        agenda().before_poll = true;
        if (shared_.srq) shared_.srq->watch_level();
        return std::min(next_sweep_, next_dial_round_);
    }

    int service_fd() const override { return service_set_.fd(); }

    void report(Statistics& statistics) const override {
        const SendPath& path = shared_.send_path;
        const unsigned unretired = shared_.completions.send_budget() - path.budget_left;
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
    Agenda& agenda() { return shared_.agenda; }
    const Port& port() const { return shared_.adapter->port(); }

    // The link owns it, and frees it after close().
    VerbsConnection* create(const Address& local, const Address& remote) {
        if (shared_.breakdown) {
            fail(FI_ENODEV, port().device, " has stopped working because ", shared_.breakdown,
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
        auto found = std::find_if(own.begin(), own.end(), suits);
        if (found == own.end()) {
            found = std::find_if(own.begin(), own.end(),
                                 [&](const Address& source) { return source.family() == remote.family(); });
        }
        if (found != own.end()) return *found;
        fail(FI_EHOSTUNREACH, port().device, " has no ", remote.family() == AF_INET ? "IPv4" : "IPv6",
             " address to reach ", remote, " from; give its network interface one");
    }

    void dial_waiting() noexcept {
        while (agenda().dialling_count < kMostConnectsInFlight && !agenda().undialled.empty()) {
            agenda().undialled.front().dial();
        }
    }

    // Peers that are stopped or gone must not keep the connects to others waiting.
    void pace_dialling(TimePoint now) noexcept {
        if (now >= next_dial_round_) {
            next_dial_round_ = kNever;
            for (VerbsConnection& connection : agenda().dialling) connection.yield_dial_slot();
        }
        dial_waiting();
        next_dial_round_ =
            agenda().undialled.empty() ? kNever : std::min(next_dial_round_, now + kLongestWaitToDial);
    }

    void free_closed() noexcept {
        while (!agenda().closed.empty()) delete &agenda().closed.pop_front();
    }

    // Goes on from these completions until there are events, or nothing is left.
    [[gnu::noinline, gnu::flatten]] std::span<const LinkEvent> handle(
        std::span<const ibv_wc> completions) noexcept {
        shared_.events.clear();
        for (;; completions = {}) {
            if (completions.empty()) {
                if (agenda().before_poll) do_chores();
                completions = shared_.completions.take();
                if (completions.empty() && !agenda().after_poll) return {};
            }
            shared_.counts.completions += completions.size();
            for (const ibv_wc& completion : completions) {
                VerbsConnection* connection = shared_.queue_pairs.find(completion.qp_num);
                if (!connection) [[unlikely]] {
                    shared_.settle_orphan(completion);
                } else if (!connection->take_usual_completion(completion)) {
                    connection->on_other_completion(completion);
                }
            }
            if (agenda().after_poll) attend_connections();
            if (!shared_.events.empty()) return shared_.events.all();
        }
    }

    [[gnu::noinline]] void do_chores() noexcept {
        agenda().before_poll = shared_.completions.has_backlog();
        if (agenda().doorbell_holder) agenda().doorbell_holder->ring();
        if (shared_.srq) shared_.srq->repost();
        while (!agenda().restocking.empty()) agenda().restocking.pop_front().restock();
        while (!agenda().announced.empty()) agenda().announced.pop_front().get_ready();
        free_closed();
    }

    [[gnu::noinline]] std::span<const LinkEvent> attend_after_frame() noexcept {
        attend_connections();
        return shared_.events.all();
    }

    void attend_connections() noexcept {
        Agenda& todo = agenda();
        while (shared_.events.has_room()) {
            if (!todo.alerted.empty()) {
                todo.alerted.pop_front().attend();
            } else if (!todo.starved.empty() && shared_.send_path.replenished) {
                todo.starved.pop_front().attend();
            } else if (todo.halted.empty() || shared_.completions.has_backlog()) {
                todo.after_poll = !todo.halted.empty();
                return;
            } else {
                if (shared_.send_path.iwarp) handle_adapter_events();
                todo.halted.front().report_down();
            }
        }
    }

    [[gnu::noinline]] void handle_adapter_events() noexcept {
        while (const std::optional<AdapterEvent> event = shared_.adapter->next_event(inbox_)) {
            const bool of_own_srq = shared_.srq && event->queue == shared_.srq->get();
            switch (event->type) {
                case IBV_EVENT_SRQ_LIMIT_REACHED:
                    if (of_own_srq) shared_.srq->grow(shared_.queue_pairs.size() * shared_.window);
                    break;
                case IBV_EVENT_PORT_ERR:
                case IBV_EVENT_PORT_ACTIVE:
                    on_port_change(event->type == IBV_EVENT_PORT_ERR);
                    break;
                case IBV_EVENT_CQ_ERR:
                    if (event->queue == shared_.completions.get()) break_down("its completion queue failed");
                    break;
                case IBV_EVENT_SRQ_ERR:
                    if (of_own_srq) break_down("its shared receive queue failed");
                    break;
                case IBV_EVENT_DEVICE_FATAL:
                    break_down("it failed or was removed");
                    break;
                default:
                    if (VerbsConnection* connection = shared_.queue_pairs.find(event->queue_pair)) {
                        connection->on_queue_pair_event(event->type);
                    }
            }
        }
    }

    // Connections outlast an outage that is shorter than the adapter's retries.
    void on_port_change(bool down) noexcept {
        if (std::exchange(shared_.port_down, down) == down) return;
        log::warning("port ", port().number, " of ", port().device, down ? " is down" : " is up again");
        if (!down) return;
        for (VerbsConnection& connection : agenda().alive) connection.probe();
    }

    // The descriptors of a removed adapter stay readable for ever.
    void break_down(const char* why) noexcept {
        if (shared_.breakdown) return;
        shared_.breakdown = why;
        wake_set_.remove(shared_.completions.fd());
        service_set_.remove(shared_.adapter->event_fd());
        for (VerbsConnection& connection : agenda().alive) {
            connection.go_down(FI_ENODEV, port().device, " has stopped working because ", why);
        }
    }

    void sweep(TimePoint now) noexcept {
        const bool first = next_sweep_ == TimePoint();
        next_sweep_ = now + shared_.timeouts.sweep;
        if (first) return;
        for (VerbsConnection& connection : agenda().alive) connection.keep_alive();
    }

    Resources shared_;
    EventInbox inbox_;
    FdSet wake_set_;
    FdSet service_set_;
    TimePoint next_sweep_{};
    TimePoint next_dial_round_ = kNever;
};

class VerbsDevice final : public Device {
public:
    VerbsDevice(std::shared_ptr<Adapter> adapter, Settings settings)
        : Device({.kind = LinkKind::verbs, .posts_by_system_call = adapter->is_software()}),
          adapter_(std::move(adapter)),
          settings_(std::move(settings)) {}

    std::unique_ptr<Link> open_link() override { return std::make_unique<VerbsLink>(adapter_, settings_); }
    RegistrationCache* cache() const override { return &adapter_->cache(); }

private:
    const std::shared_ptr<Adapter> adapter_;
    const Settings settings_;
};

class VerbsDriver final : public Driver {
public:
    std::vector<Port> ports(const Settings& settings) const override {
        return select_ports(find_ports(), settings.devices);
    }

    std::unique_ptr<Device> open(const Port& port, const Settings& settings) const override {
        return std::make_unique<VerbsDevice>(std::make_shared<Adapter>(port, settings), settings);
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
