#pragma once

#include <list>

#include "link/shm/complaints.h"
#include "link/shm/invitations.h"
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

    // Whether ibx_proxyd still has descriptors in flight to a client whose connection has ended.
    bool has_unread_offers() const { return !unread_offers_.empty(); }

    // For connections.
    void attend(ShmConnection& connection) noexcept; // it has work that no peer will ring for
    void wake() noexcept;
    void retire(ShmConnection& connection) noexcept;
    void retry_soon(ShmConnection& connection) noexcept;
    void note_offer(ShmConnection& connection) noexcept; // it has sent its memory
    void check_room_for_offer() const;                   // throws ETOOMANYREFS
    void keep_while_unread(Socket socket) noexcept;
    void watch_process(ShmConnection& connection) noexcept;
    Invitations& invitations() { return invitations_; }
    Complaints& complaints() { return complaints_; }
    int doorbell_fd() const { return doorbell_memory_.get(); }
    const Canary& canary() const { return canary_page_.canary(); }
    Duration connect_timeout() const { return connect_timeout_; }
    const FdSet& wake_set() const { return wake_set_; }
    const FdSet& service_set() const { return service_set_; }
    Batch& batch() { return batch_; }
    size_t& bulk_budget() { return bulk_budget_; }
    uint16_t window() const { return window_; }
    LinkKind kind() const { return kind_; }
    const Placement& placement() const { return placement_; }

private:
    using ParkedList = List<ShmConnection, Parked>;
    using PolledList = List<ShmConnection, Polled>;
    using Owned = std::unique_ptr<ShmConnection, ConnectionCloser>;

    static constexpr unsigned kPollsPerRound = 256;

    Owned create(Side side, const Address& local);
    std::span<const LinkEvent> keep_house_and_collect() noexcept;
    std::span<const LinkEvent> collect() noexcept;
    void include(ShmConnection& connection) noexcept;
    void include_if_working(ShmConnection* connection) noexcept;
    void include_rung(uint32_t groups) noexcept;
    void end_round() noexcept;
    void review(ShmConnection& connection, size_t crowd) noexcept;
    void park(ShmConnection& connection) noexcept;
    void sweep_parked() noexcept;
    void wake_if_working() noexcept;
    void retry_refused(TimePoint now) noexcept;
    void look_after_all() noexcept;
    void free_retired() noexcept;

    PolledList polled_;
    unsigned polls_left_in_round_ = kPollsPerRound;
    UniqueFd doorbell_memory_;
    Doorbell doorbell_;
    Batch batch_;
    CanaryPage canary_page_;

    std::vector<ShmConnection*> table_; // by number, with gaps; this and retired_ own the connections
    std::vector<size_t> free_numbers_;
    ConnectionQueue retired_;
    ParkedList newly_parked_; // since the last arm()
    ParkedList to_sweep_;
    unsigned rounds_ = 0;

    Invitations invitations_{table_};
    ConnectionQueue refused_; // the kernel would not pass their descriptors
    ConnectionQueue offered_;
    ConnectionQueue open_; // the one whose peer was looked for longest ago comes first
    std::list<Socket> unread_offers_;
    Complaints complaints_;
    TimePoint next_retry_{};
    Duration connect_timeout_;

    FdSet wake_set_;
    FdSet service_set_;
    EventFd own_event_;
    UniqueFd sweep_timer_;
    uint32_t sleeps_ = 0;
    bool armed_ = false;
    bool armed_this_round_ = false;
    TimePoint next_look_{};

    size_t bulk_budget_ = 8 * kBulkBytes;
    uint16_t window_;
    LinkKind kind_;
    // Of the thread that opens the domain, since the service thread, which accepts, may run elsewhere.
    Placement placement_ = Placement::on_callers_node();
};

} // namespace ibx::shm
