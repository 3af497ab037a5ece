#pragma once

#include "link/shm/connection.h"

// One worker's shm link, which owns its connections. It polls those that are busy. Idle ones are parked:
// their peers ring the doorbell, so they add nothing to a poll.
namespace ibx::shm {

class ShmLink final : public Link {
public:
    // With LinkKind::proxy, it never reads a peer's private memory.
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
    bool has_unread_segments() const { return !shared_.unread_segments.empty(); }

    void wake() noexcept { shared_.wake(); }

private:
    using Owned = std::unique_ptr<ShmConnection, ConnectionCloser>;

    Owned create(Side side, const Address& local);
    std::span<const LinkEvent> poll_slow() noexcept;
    std::span<const LinkEvent> collect() noexcept;
    void poll_if_working(ShmConnection* connection) noexcept;
    void poll_rung(uint32_t groups) noexcept;
    void end_round() noexcept;
    void park_or_unpark(ShmConnection& connection, size_t polled_count) noexcept;
    void park(ShmConnection& connection) noexcept;
    void sweep_parked() noexcept;
    void wake_if_working() noexcept;
    void retry_handshakes(TimePoint now) noexcept;
    void check_connections() noexcept;

    Resources shared_;
    List<ShmConnection, Parked> newly_parked_; // since the last arm()
    List<ShmConnection, Parked> to_sweep_;     // when sweep_timer_ fires
    UniqueFd sweep_timer_;
    unsigned rounds_ = 0;
    uint32_t sleeps_ = 0;
    bool armed_this_round_ = false;
    TimePoint next_retry_{};
    TimePoint next_check_{};
};

} // namespace ibx::shm
