#pragma once

#include "link/device.h"
#include "support/rationed_log.h"

namespace ibx {

// One worker's links, one on each of its domain's devices. This is the only place that chooses between them.
class LinkSet {
public:
    static constexpr size_t kMostLinks = 15;
    static constexpr Duration kRetryInterval = std::chrono::milliseconds(1); // for events that are held back

    // `service_fds` gets the descriptors that call for service().
    LinkSet(std::span<const Device> devices, const FdSet& service_fds);

    // Tries each link in turn, and gives null if none can reach the address. Both calls throw Failure.
    using Greeter = std::function<std::vector<std::byte>(const DeviceTraits&)>;
    ConnectionHandle connect(const Address& local, const Address& remote, bool to_self,
                             const Greeter& greeting, bool may_use_shared_memory = true);
    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting);
    // Link::redirect() of the link that the request came by.
    bool redirect(Request& request) noexcept;

    // Gives `handle` one batch of events from each link that has any, and says whether one had.
    [[gnu::always_inline]] bool poll(auto handle) noexcept {
        bool anything = false;
        for (Link* const* link = active_.data(); *link; ++link) {
            const std::span<const LinkEvent> events = (*link)->poll();
            if (events.empty()) continue;
            handle(events);
            anything = true;
        }
        return anything;
    }

    // Keeps the rest of a batch that there was no memory for. Its link is neither polled nor serviced until
    // that has been handled, so the link's peers run out of room and wait.
    void hold_back(std::span<const LinkEvent> events) noexcept;
    bool holds_back() const;
    // `handle` returns the events that it still cannot take.
    void retry_held_back(std::span<const LinkEvent> (*handle)(std::span<const LinkEvent>)) noexcept;

    // These are Link's calls, for every link.
    void arm() noexcept;
    TimePoint service(TimePoint now) noexcept;
    std::span<const int> wake_fds() const { return wake_fds_; }
    void report(Statistics& statistics) const;
    std::string describe() const;

    // Whether other processes on this host are reached without the network.
    bool has_local_link() const;

private:
    struct Member {
        const Device* device;
        std::unique_ptr<Link> link;
        std::span<const LinkEvent> held_back;
    };

    Link& activate(const Member& member);

    std::array<Link*, kMostLinks + 1> active_{}; // those that have had a connection, up to the first null
    std::vector<Member> members_;
    std::vector<int> wake_fds_;
    const FdSet& service_fds_;
    RationedLog shortages_;
};

} // namespace ibx
