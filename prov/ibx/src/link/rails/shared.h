#pragma once

#include "link/rails/lane.h"
#include "link/rails/quota.h"
#include "link/rails/replay_log.h"
#include "support/buckets.h"
#include "support/timers.h"

// What the channels of one link share. The link and its channels both work on this, so a channel never calls
// the link.
namespace ibx::rails {

struct Alive;
struct Scheduled;
struct ByTicket;
class DormantChannel;

constexpr size_t kTicketsPerBucket = 8; // look-ups are rare, and every peer pays for the table

// A channel that is getting a lane.
struct Waiter : Hook<> {
    Waiter(Channel& of, Timers<Waiter>& timers) : channel(of), timer(timers, *this) {}

    Channel& channel;
    Timers<Waiter>::Timer timer;
};

// Members are destroyed in reverse order, so each stands after those that it needs.
struct Shared {
    Shared(std::shared_ptr<Adapters> device, const Settings& link_settings, verbs::Frontend& frontend,
           datagram::Keeper& keeper)
        : settings(link_settings),
          adapters(std::move(device)),
          hosts(rails, settings),
          quota(settings, adapters->open(0)->attributes().max_qp, adapters->quotas),
          wake_event(keeper.wake_event),
          service_event(keeper.service_event) {
        for (size_t index = 0; index < adapters->ports().size(); ++index)
            rails.emplace_back(index, *adapters, settings, frontend, keeper);
    }

    // The next poll looks at every rail, and at the channels that are scheduled.
    void poll_all_soon() {
        quick_polls_left = datagram_polls_left = 0;
        wants_full_poll = true;
    }
    void look_again(Waiter& waiter, TimePoint due) {
        if (due < dialling_later.next_due() && !in_service) service_event.signal();
        waiter.unlink();
        waiter.timer.set(due);
    }
    uint16_t& join_port(sa_family_t family) { return join_ports[family == AF_INET6]; }

    int64_t quick_polls_left = 0;    // which look at one rail only
    int64_t datagram_polls_left = 0; // the same for the datagrams of one rail
    bool wants_full_poll = false;    // since the last pass over the rails began
    Bytes reserved;                  // the frame between a reserve() and its commit()

    const Settings settings;
    const std::shared_ptr<Adapters> adapters;
    Rails rails;
    RemoteHosts hosts;
    Quota quota;
    BlockPool blocks;
    Pool<Piece> pieces;
    size_t pieces_in_flight = 0;
    uint32_t last_question = 0;

    verbs::EventBatch events;
    WakeEvent& wake_event; // wakes a sleeper for a channel that is scheduled
    EventFd& service_event;
    std::array<uint16_t, 2> join_ports{};

    List<Channel, Alive> alive;
    List<Channel, Alive> closed; // are freed when the batch in hand comes back
    List<Channel, Scheduled> scheduled;
    List<Waiter> dialling_now;
    Timers<Waiter> dialling_later;
    Buckets<Channel, ByTicket> by_ticket;
    bool in_service = false;
    size_t channels = 0;
    uint64_t resumes = 0;
    uint64_t retirements = 0;

    // Dormant channels are in no other list, and not among `channels`.
    Buckets<DormantChannel, ByTicket> dormant_by_ticket;
    size_t dormant_channels = 0;
    std::vector<Address> local_hosts;
    const Device* device = nullptr;
};

} // namespace ibx::rails
