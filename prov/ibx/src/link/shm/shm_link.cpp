#include "link/shm/shm_link.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include "link/shm/listener.h"
#include "link/shm/names.h"
#include "link/shm/sealed_memory.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/threads/fork.h"

namespace ibx::shm {
namespace {

constexpr unsigned kIdleRoundsToPark = 64;
constexpr size_t kFewConnections = 16;
constexpr auto kLookInterval = std::chrono::seconds(1);
constexpr auto kRetryInterval = std::chrono::milliseconds(20);
constexpr size_t kProcessesPerLook = 32;
constexpr size_t kMostUnreadOffers = 16; // an honest client has two for each domain

// Below the ports that listeners are given, and above the privileged ones.
constexpr unsigned kFirstConnectorPort = 1024;
constexpr unsigned kConnectorPorts = 32768 - kFirstConnectorPort;

// A writer does not fence for a polled connection, so it can miss the moment of parking while its frame
// is still on its way to the cache. One sweep, this much later, finds such a frame.
constexpr itimerspec kSweepAfterParking{.it_value = {.tv_nsec = 1'000'000}};

// The socket's name holds the port, so the port costs no descriptor. Counting on from a random one keeps
// those of one process apart, whichever listeners they call.
Address claim_port(const Socket& socket, const Address& local, const Address& listener) {
    if (local.port() != 0) {
        if (socket.take_name(socket_name(local, listener))) return local;
        fail(FI_EADDRINUSE, "another endpoint is connected there from ", local, "; choose another port");
    }
    struct Counter {
        std::atomic<unsigned> next = random_bits() % kConnectorPorts;
    };
    for (unsigned tries = 0; tries < kConnectorPorts; ++tries) {
        const Address address =
            local.with_port(kFirstConnectorPort + per_process<Counter>().next++ % kConnectorPorts);
        if (address.port() != listener.port() && socket.take_name(socket_name(address, listener)))
            return address;
    }
    fail(FI_EADDRINUSE, "no port is free on ", local.host(), "; close some endpoints");
}

template <typename Tag>
void move_to(List<ShmConnection, Tag>& list, ShmConnection& connection) {
    list.remove(connection);
    list.push_back(connection);
}

bool dial_own_user(Socket& socket, const Address& address) {
    if (!socket.connect(socket_name(address))) return false;
    if (socket.peer().uid == geteuid()) return true;
    log::warning("ignoring the shared-memory listener at ", address, ": it belongs to user ",
                 socket.peer().uid);
    return false;
}

} // namespace

ShmLink::ShmLink(const Settings& settings, LinkKind kind)
    : doorbell_memory_(create_sealed("ibx-doorbell", Doorbell::kBytes)),
      doorbell_(map_sealed(doorbell_memory_, Doorbell::kBytes)),
      connect_timeout_(settings.connect_timeout),
      sweep_timer_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "creating a timer")),
      window_(std::min<size_t>(settings.credits.value_or(kSlots), kSlots)),
      kind_(kind) {
    wake_set_.add(own_event_.fd());
    service_set_.add(sweep_timer_.get());
}

ShmLink::~ShmLink() {
    for (ShmConnection* connection : table_) {
        if (connection) connection->close();
    }
    free_retired();
}

ConnectionHandle ShmLink::connect(const Address& local, const Address& remote, Bytes greeting) {
    try {
        for (const Address& address : addresses_serving(remote, local)) {
            Socket socket = Socket::create();
            if (!dial_own_user(socket, address)) continue;
            largest_bulk_area(); // the peer most likely has the same limit, and could only log it
            const Address claimed = claim_port(socket, local, address);
            return connect_over(std::move(socket), claimed, remote, greeting);
        }
        return nullptr;
    } catch (const Failure& failure) {
        if (failure.code() != FI_EAGAIN) throw;
        Owned refused = create(Side::connector, local);
        refused->break_off(FI_EAGAIN, failure.what());
        return refused;
    }
}

ConnectionHandle ShmLink::connect_over(Socket socket, const Address& local, const Address& remote,
                                       Bytes greeting) {
    Owned connection = create(Side::connector, local);
    connection->begin(std::move(socket), {.kind = Handshake::Kind::connect,
                                          .source = local,
                                          .destination = remote,
                                          .greeting = {greeting.begin(), greeting.end()}});
    invitations_.invite_if_idle(*connection);
    return connection;
}

ConnectionHandle ShmLink::accept(std::unique_ptr<Request> request, Bytes greeting) {
    auto& caller = static_cast<ShmRequest&>(*request);
    Owned connection = create(Side::acceptor, caller.handshake.destination);
    connection->begin(std::move(caller.socket),
                      {.kind = Handshake::Kind::accept, .greeting = {greeting.begin(), greeting.end()}});
    return connection;
}

ShmLink::Owned ShmLink::create(Side side, const Address& local) {
    if (free_numbers_.empty()) {
        table_.push_back(nullptr);
        free_numbers_.reserve(table_.capacity()); // so that retire() need not allocate
        free_numbers_.push_back(table_.size() - 1);
    }
    const size_t number = free_numbers_.back();
    table_[number] = new ShmConnection(*this, side, local, number);
    free_numbers_.pop_back();
    return Owned(table_[number]);
}

void ShmLink::retry_soon(ShmConnection& connection) noexcept { move_to(refused_, connection); }
void ShmLink::note_offer(ShmConnection& connection) noexcept { move_to(offered_, connection); }
void ShmLink::watch_process(ShmConnection& connection) noexcept { move_to(open_, connection); }

// What a client leaves unread counts against the daemon's user, and so against every other client.
void ShmLink::check_room_for_offer() const {
    if (length_of(offered_) + unread_offers_.size() < kMostUnreadOffers) return;
    fail(ETOOMANYREFS, "the process does not take the memory that it asks for");
}

void ShmLink::keep_while_unread(Socket socket) noexcept try {
    socket.hang_up();
    if (socket.has_unread_output()) unread_offers_.push_back(std::move(socket));
} catch (const std::bad_alloc&) {
    // One offer goes uncounted.
}

// Most polls find nothing, and those make no call and save no register.
std::span<const LinkEvent> ShmLink::poll() noexcept {
    if (--polls_left_in_round_ == 0 || doorbell_.rung()) [[unlikely]]
        return keep_house_and_collect();
    for (const ShmConnection& connection : polled_) {
        if (!connection.quiet()) return collect();
    }
    return {};
}

[[gnu::noinline]] std::span<const LinkEvent> ShmLink::keep_house_and_collect() noexcept {
    if (polls_left_in_round_ == 0) end_round();
    if (doorbell_.rung()) include_rung(doorbell_.take_groups());
    return collect();
}

[[gnu::noinline]] std::span<const LinkEvent> ShmLink::collect() noexcept {
    LinkEvent* next = batch_.events.data();
    for (ShmConnection& connection : polled_) {
        if (next > &batch_.events[Batch::kMostEvents - kEventsPerPoll]) [[unlikely]] {
            // Those that were left out come first next time.
            while (&polled_.front() != &connection) polled_.push_back(polled_.pop_front());
            break;
        }
        next = connection.poll(next);
    }
    return {batch_.events.data(), next};
}

void ShmLink::include(ShmConnection& connection) noexcept {
    if (!PolledList::holds(connection)) polled_.push_back(connection);
}

void ShmLink::include_if_working(ShmConnection* connection) noexcept {
    if (connection && connection->has_work()) include(*connection);
}

void ShmLink::include_rung(uint32_t groups) noexcept {
    doorbell_.take_buttons(groups, table_.size(), [&](size_t number) {
        for (; number < table_.size(); number += Doorbell::kButtons) include_if_working(table_[number]);
    });
}

void ShmLink::attend(ShmConnection& connection) noexcept {
    include(connection);
    wake();
}

void ShmLink::end_round() noexcept {
    polls_left_in_round_ = kPollsPerRound;
    free_retired();
    const size_t crowd = std::max(length_of(polled_), kFewConnections);
    for (ShmConnection& connection : polled_) review(connection, crowd);
    armed_this_round_ = false;

    // Any peer can clear the doorbell, so one parked connection is looked at even without it.
    if (!table_.empty()) include_if_working(table_[++rounds_ % table_.size()]);
}

// Each poll looks at the whole crowd. So in a large one, a connection is parked after fewer idle rounds, and
// a single frame does not unpark it.
void ShmLink::review(ShmConnection& connection, size_t crowd) noexcept {
    const size_t rounds_to_park = std::max<size_t>(kIdleRoundsToPark * kFewConnections / crowd, 1);
    const bool was_busy = connection.was_busy();
    const unsigned idle_rounds = connection.count_idle_round();
    if (!connection.parked()) {
        const bool alone = &polled_.front() == &polled_.back();
        if (idle_rounds >= rounds_to_park && !alone) park(connection);
    } else if (idle_rounds > 0) {
        PolledList::remove(connection);
    } else if (!armed_this_round_ && (was_busy || crowd == kFewConnections)) {
        wake(); // from now on this peer wakes nobody
        connection.set_parked(false);
    }
}

void ShmLink::park(ShmConnection& connection) noexcept {
    connection.set_parked(true);
    move_to(newly_parked_, connection);
}

void ShmLink::arm() noexcept {
    wake_set_.for_each_ready([&](void* connection) {
        if (!connection) return own_event_.clear();
        static_cast<ShmConnection*>(connection)->discard_nudges();
    });
    for (ShmConnection& connection : polled_) {
        if (!connection.parked()) {
            park(connection);
        } else if (!connection.has_work()) {
            PolledList::remove(connection);
        }
    }
    if (!newly_parked_.empty()) timerfd_settime(sweep_timer_.get(), 0, &kSweepAfterParking, nullptr);
    while (!newly_parked_.empty()) to_sweep_.push_back(newly_parked_.pop_front());

    armed_ = armed_this_round_ = true;
    sleeps_ = std::max(sleeps_ + 1, 1U);
    include_rung(doorbell_.set_sleep_and_take_groups(sleeps_));
}

void ShmLink::wake() noexcept {
    if (!std::exchange(armed_, false)) return;
    own_event_.signal();
    doorbell_.end_sleep();
}

TimePoint ShmLink::service(TimePoint now) noexcept {
    service_set_.for_each_ready([&](void* connection) {
        if (connection) return static_cast<ShmConnection*>(connection)->on_socket_event();
        uint64_t expirations = 0;
        if (read(sweep_timer_.get(), &expirations, sizeof expirations) > 0) sweep_parked();
    });
    if (now >= next_look_) {
        next_look_ = now + kLookInterval;
        look_after_all();
    }
    if (!refused_.empty() && now >= next_retry_) retry_refused(now);
    return std::min({next_look_, invitations_.expire(now), refused_.empty() ? kNever : next_retry_});
}

void ShmLink::retry_refused(TimePoint now) noexcept {
    next_retry_ = now + kRetryInterval;
    for (size_t left = length_of(refused_); left > 0; --left) refused_.pop_front().on_socket_event();
}

void ShmLink::look_after_all() noexcept {
    for (ShmConnection* connection : table_) {
        if (connection) connection->trim();
        include_if_working(connection);
    }
    for (size_t left = std::min(length_of(open_), kProcessesPerLook); left > 0; --left) {
        move_to(open_, open_.front());
        open_.back().check_peer_process();
    }
    unread_offers_.remove_if([](const Socket& socket) { return !socket.has_unread_output(); });
    wake_if_working();
}

void ShmLink::sweep_parked() noexcept {
    while (!to_sweep_.empty()) include_if_working(&to_sweep_.pop_front());
    wake_if_working();
}

void ShmLink::wake_if_working() noexcept {
    for (const ShmConnection& connection : polled_) {
        if (connection.has_work()) return wake();
    }
}

// The batch in hand may point into it, so the next poll() frees it, by ending its round early.
void ShmLink::retire(ShmConnection& connection) noexcept {
    PolledList::remove(connection);
    ParkedList::remove(connection);
    move_to(retired_, connection);
    table_[connection.number()] = nullptr;
    free_numbers_.push_back(connection.number());
    polls_left_in_round_ = 1;
}

void ShmLink::free_retired() noexcept {
    for (const ShmConnection& connection : retired_) delete &connection;
}

void ShmLink::report(Statistics& statistics) const { statistics.add("shm_polled_rings", length_of(polled_)); }

} // namespace ibx::shm
