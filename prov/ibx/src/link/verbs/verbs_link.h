#pragma once

#include "link/verbs/connection.h"

// One worker's queue pairs on one adapter port. The link polls their CQ, and hands them rdma_cm events,
// adapter events and keepalive ticks. A connection here ends with its queue pair; link/rails/ makes ones that
// do not.
namespace ibx::verbs {

// What a link is part of. Several links can share one.
class Frontend {
public:
    virtual ~Frontend() = default;
    // Makes of a batch, which it may change, what poll() returns. A single data frame does not come here.
    virtual std::span<const LinkEvent> review(std::span<LinkEvent> events) noexcept { return events; }

    // These are wake_fd() and service_fd(). A link has no sets of its own, since Linux nests only a few.
    FdSet wake_set;
    FdSet service_set;
};

using QpHandle = std::unique_ptr<VerbsConnection, ConnectionCloser>;

// Throws Failure for the loopback address of another host.
void require_within_reach(const Address& remote);

class VerbsLink : public Link {
public:
    VerbsLink(std::shared_ptr<Adapter> adapter, const Settings& settings, Frontend& frontend);
    ~VerbsLink() override;

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        return connect(local, remote, greeting, {});
    }
    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        return accept(*request, greeting, {});
    }
    QpHandle connect(const Address& local, const Address& remote, Bytes greeting, const Preamble& preamble);
    QpHandle accept(Request& request, Bytes greeting, const Preamble& preamble);

    std::span<const LinkEvent> poll() noexcept final;
    void arm() noexcept override;
    int wake_fd() const override { return frontend_.wake_set.fd(); }
    TimePoint service(TimePoint now) noexcept override;
    int service_fd() const override { return frontend_.service_set.fd(); }
    void report(Statistics& statistics) const override;

    // The addresses to call from and to. Throws Failure.
    std::pair<Address, Address> ends_for(const Address& local, const Address& remote) const;
    void require_working() const; // throws Failure
    const Resources& resources() const { return shared_; }
    bool has_connections() const { return !shared_.work.alive.empty(); }
    bool needs_polling() const { return has_connections() || !shared_.work.closed.empty(); }

private:
    WorkLists& work() { return shared_.work; }
    const Port& port() const { return shared_.adapter->port(); }

    std::span<const LinkEvent> report_batch() { return frontend_.review(shared_.events.all()); }

    QpHandle create(const Address& local, const Address& remote);
    Address source_for(const Address& local, const Address& remote) const;
    void start_queued_connects() noexcept;
    void pace_connects(TimePoint now) noexcept;
    std::span<const LinkEvent> handle(std::span<const ibv_wc> completions) noexcept;
    std::span<const LinkEvent> progress_after_frame() noexcept;
    void run_deferred_work() noexcept;
    void progress_connections() noexcept;
    void handle_adapter_events() noexcept;
    void on_port_change(bool down) noexcept;
    void fail_link(const char* why, bool adapter_lost = false) noexcept;
    void end_drain(uint32_t qp_num) noexcept;
    void start_sweep(TimePoint now) noexcept;
    void sweep_slice(TimePoint now) noexcept;
    void unwatch() noexcept;

    Resources shared_;
    EventInbox inbox_;
    Frontend& frontend_;
    TimePoint next_sweep_{};
    TimePoint next_slice_ = kNever;
    TimePoint next_connect_round_ = kNever;
};

} // namespace ibx::verbs
