#pragma once

#include "link/datagram/connection.h"
#include "link/verbs/verbs_link.h"

// One worker's datagram connections on one adapter port. They share one UD queue pair, so a peer costs the
// adapter nothing. The link checks each datagram, and hands it to its connection.
namespace ibx::datagram {

// Whoever keeps connections dormant.
class Keeper {
public:
    // The peer of what `holder` keeps has sent a frame. This calls DatagramLink::wake(), and gives the
    // connection for the `woken` event. It is null if there is no memory.
    virtual Connection* on_stirred(void* holder) noexcept = 0;

    // Its datagram links signal these too, which saves descriptors. It arms the one before their arm(), and
    // clears the other before their service().
    WakeEvent wake_event;
    EventFd service_event;

protected:
    ~Keeper() = default;
};

class DatagramLink {
public:
    // It stands beside `link`, on the same adapter and with the same frontend. Throws Failure.
    DatagramLink(const verbs::VerbsLink& link, verbs::Frontend& frontend, Keeper& keeper, Counts& counts);
    DatagramLink(const DatagramLink&) = delete;
    ~DatagramLink();

    // As verbs::VerbsLink's.
    DatagramHandle connect(const Address& local, const Address& remote, Bytes greeting,
                           const verbs::Preamble& preamble);
    DatagramHandle accept(verbs::VerbsRequest& request, Bytes greeting, const verbs::Preamble& preamble);

    // These two are for what DatagramConnection::leave_dormant() has left. It is gone if the peer has said
    // goodbye, or if it was left with an earlier link. wake() then gives null; it throws bad_alloc.
    DatagramHandle wake(Slot slot, const void* holder);
    void drop(Slot slot, const void* holder) noexcept;

    // As Link's.
    [[gnu::always_inline]] std::span<LinkEvent> poll() noexcept {
        if (shared_.has_work) [[unlikely]]
            return handle({});
        const std::span<const ibv_wc> completions = shared_.qp.poll();
        return completions.empty() ? std::span<LinkEvent>() : handle(completions);
    }
    void arm() noexcept;
    TimePoint service(TimePoint now) noexcept;
    void report(Statistics& statistics) const { shared_.qp.report(statistics); }

    // While all peers are dormant, the service thread waits for their datagrams, and polls after service().
    bool needs_polling() const { return shared_.awake > 0 || shared_.has_work || !left_to_service_; }
    void fail(const char* why) noexcept { shared_.fail(why); }
    bool has_failed() const { return shared_.fatal_error; }
    bool has_connections() const { return shared_.awake > 0; }

private:
    DatagramHandle create();
    Association* dormant_at(Slot slot, const void* holder);
    std::span<LinkEvent> handle(std::span<const ibv_wc> completions) noexcept;
    [[gnu::always_inline]] inline void on_received(const ibv_wc& completion) noexcept;
    void on_other_datagram(Association& association, const Header& header, Bytes payload,
                           const ibv_wc& completion) noexcept;
    bool wakes(Association& association, const Header& header) noexcept;
    inline void progress_connections() noexcept;
    void run_deferred_work() noexcept;
    void start_queued_calls() noexcept;
    void finish_goodbyes() noexcept;
    void unwatch() noexcept;

    Shared shared_;
    const verbs::VerbsLink& link_;
    verbs::Frontend& frontend_;
    Keeper& keeper_;
    verbs::EventInbox inbox_;
    TimePoint next_epoch_{};
    bool left_to_service_ = false;
};

} // namespace ibx::datagram
