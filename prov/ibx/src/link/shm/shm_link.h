#pragma once

#include "link/shm/connection.h"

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
    int wake_fd() const override { return shared_.wake_set.fd(); }
    TimePoint service(TimePoint now) noexcept override;
    int service_fd() const override { return shared_.service_set.fd(); }
    void report(Statistics& statistics) const override;

    // As connect(), over a socket that the caller has dialled and whose owner it has checked.
    ConnectionHandle connect_over(Socket socket, const Address& local, const Address& remote, Bytes greeting);

    // Whether ibx_proxyd still has descriptors in flight to a client whose connection has ended.
    bool has_unread_offers() const { return !shared_.unread_offers.empty(); }

    void wake() noexcept { shared_.wake(); }

private:
    using Owned = std::unique_ptr<ShmConnection, ConnectionCloser>;

    Owned create(Side side, const Address& local);
    std::span<const LinkEvent> keep_house_and_collect() noexcept;
    std::span<const LinkEvent> collect() noexcept;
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

    Resources shared_;
    List<ShmConnection, Parked> newly_parked_; // since the last arm()
    List<ShmConnection, Parked> to_sweep_;     // when sweep_timer_ fires
    UniqueFd sweep_timer_;
    unsigned rounds_ = 0;
    uint32_t sleeps_ = 0;
    bool armed_this_round_ = false;
    TimePoint next_retry_{};
    TimePoint next_look_{};
};

} // namespace ibx::shm
