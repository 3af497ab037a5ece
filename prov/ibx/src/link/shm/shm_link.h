#pragma once

#include "link/shm/connection.h"
#include "memory/placement.h"

namespace ibx::shm {

// Polls the connections that are in use and leaves the others to the doorbell.
class ShmLink final : public Link {
public:
    // With any other kind than shm, peers' memory is never touched.
    explicit ShmLink(const Settings& settings, LinkKind kind = LinkKind::shm);
    ~ShmLink() override;

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override;
    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override;
    std::span<const LinkEvent> poll() noexcept override;
    void arm() noexcept override;
    int wake_fd() const override { return wake_set_.fd(); }
    TimePoint service(TimePoint now) noexcept override;
    int service_fd() const override { return service_set_.fd(); }
    void report(Statistics& statistics) const override;

    // As connect(), over a socket that the caller has dialled and whose owner it has checked.
    ConnectionHandle connect_over(Socket socket, const Address& local, const Address& remote, Bytes greeting);

    // For connections.
    void attend(ShmConnection& connection) noexcept; // it has work that no peer will ring for
    void wake() noexcept;
    void retire(ShmConnection& connection) noexcept;
    const FdSet& wake_set() const { return wake_set_; }
    const FdSet& service_set() const { return service_set_; }
    Batch& batch() { return batch_; }
    size_t& bulk_budget() { return bulk_budget_; }
    uint16_t window() const { return window_; }
    LinkKind kind() const { return kind_; }
    const Placement& placement() const { return placement_; }

private:
    using Group = List<ShmConnection, InGroup>;
    using PolledList = List<ShmConnection, Polled>;
    using Owned = std::unique_ptr<ShmConnection, ConnectionCloser>;

    static constexpr unsigned kPollsPerRound = 256;

    Owned create(Side side, Mapping segment, const Address& local);
    Handshake handshake(Handshake::Kind kind, const ShmConnection& connection, Bytes greeting) const;
    std::span<const LinkEvent> keep_house_and_collect() noexcept;
    std::span<const LinkEvent> collect() noexcept;
    void include(ShmConnection& connection) noexcept;
    void include_working(uint32_t groups) noexcept;
    void end_round() noexcept;
    void review(ShmConnection& connection) noexcept;
    void park(ShmConnection& connection) noexcept;
    void sweep() noexcept;
    void free_retired() noexcept;

    PolledList polled_;
    unsigned polls_left_in_round_ = kPollsPerRound;
    UniqueFd doorbell_memory_;
    Doorbell doorbell_;
    Batch batch_;
    CanaryPage canary_page_;

    std::array<Group, Doorbell::kGroups> groups_; // these and retired_ own the connections
    Group retired_;
    unsigned rounds_ = 0;
    unsigned connections_made_ = 0;

    FdSet wake_set_;
    FdSet service_set_;
    Bell own_bell_;
    UniqueFd sweep_timer_;
    uint32_t sleeps_ = 0;
    bool armed_ = false;
    bool armed_this_round_ = false;
    bool newly_parked_ = false;
    TimePoint next_trim_{};

    size_t bulk_budget_ = 8 * kBulkBytes;
    uint16_t window_;
    LinkKind kind_;
    // Of the thread that opens the domain, since the service thread, which accepts, may run elsewhere.
    Placement placement_ = Placement::on_callers_node();
};

} // namespace ibx::shm
