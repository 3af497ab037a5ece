#include "link/shm/shm_link.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <cassert>

#include "link/shm/listener.h"
#include "link/shm/names.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/threads/fork.h"

namespace ibx::shm {
namespace {

constexpr unsigned kIdleRoundsToPark = 64;
constexpr size_t kFewConnections = 16;
constexpr auto kCheckInterval = std::chrono::seconds(1);
constexpr auto kRetryInterval = std::chrono::milliseconds(20);
constexpr size_t kProcessesPerCheck = 32;

// Below the ports that listeners are given, and above the privileged ones.
constexpr unsigned kFirstConnectorPort = 1024;
constexpr unsigned kConnectorPorts = 32768 - kFirstConnectorPort;

// A writer does not fence for a polled connection, so it can miss the moment of parking while its frame
// is still on its way to the cache. One sweep, this much later, finds such a frame.
constexpr itimerspec kSweepAfterParking{.it_value = {.tv_nsec = 1'000'000}};

// A connector claims its port by putting it in its socket's name, which costs no further descriptor. Counting
// on from a random port keeps a process's ports distinct, whichever listeners they call.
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

bool dial_own_user(Socket& socket, const Address& address) {
    if (!socket.connect(socket_name(address))) return false;
    if (socket.peer().uid == geteuid()) return true;
    log::warning("ignoring the shared-memory listener at ", address, ": it belongs to user ",
                 socket.peer().uid);
    return false;
}

} // namespace

ShmLink::ShmLink(const Settings& settings, LinkKind kind)
    : shared_{.kind = kind,
              .window = uint16_t(std::min<size_t>(settings.credits.value_or(kSlots), kSlots)),
              .connect_timeout = settings.connect_timeout},
      sweep_timer_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "creating a timer")) {
    shared_.wake_set.add(shared_.wake_event.fd());
    shared_.service_set.add(sweep_timer_.get());
}

ShmLink::~ShmLink() {
    for (ShmConnection* connection : shared_.table) {
        if (connection) connection->close();
    }
    delete_all(shared_.closed);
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
        refused->go_down(FI_EAGAIN, failure.what());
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
    shared_.invitations.invite_if_idle(*connection);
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
    if (shared_.free_numbers.empty()) {
        shared_.table.push_back(nullptr);
        shared_.free_numbers.reserve(shared_.table.capacity()); // so that close() need not allocate
        shared_.free_numbers.push_back(shared_.table.size() - 1);
    }
    const size_t number = shared_.free_numbers.back();
    assert(!shared_.table[number]);
    shared_.table[number] = new ShmConnection(shared_, side, local, number);
    shared_.free_numbers.pop_back();
    return Owned(shared_.table[number]);
}

// Most polls find nothing. The rest of the work is out of line, so that those make no call and save no
// register.
std::span<const LinkEvent> ShmLink::poll() noexcept {
    if (--shared_.polls_left_in_round == 0 || shared_.doorbell.rung()) [[unlikely]]
        return poll_slow();
    for (const ShmConnection& connection : shared_.polled) {
        if (!connection.quiet()) return collect();
    }
    return {};
}

[[gnu::noinline]] std::span<const LinkEvent> ShmLink::poll_slow() noexcept {
    if (shared_.polls_left_in_round == 0) end_round();
    if (shared_.doorbell.rung()) poll_rung(shared_.doorbell.take_groups());
    return collect();
}

[[gnu::noinline]] std::span<const LinkEvent> ShmLink::collect() noexcept {
    LinkEvent* next = shared_.batch.events.data();
    for (ShmConnection& connection : shared_.polled) {
        if (next > &shared_.batch.events[Batch::kMostEvents - kEventsPerPoll]) [[unlikely]] {
            // Those that were left out come first next time.
            while (&shared_.polled.front() != &connection)
                shared_.polled.move_to_back(shared_.polled.front());
            break;
        }
        next = connection.poll(next);
        assert(next <= shared_.batch.events.end());
    }
    return {shared_.batch.events.data(), next};
}

void ShmLink::poll_if_working(ShmConnection* connection) noexcept {
    if (connection && connection->has_work() && !shared_.polled.holds(*connection))
        shared_.polled.push_back(*connection);
}

void ShmLink::poll_rung(uint32_t groups) noexcept {
    shared_.doorbell.take_bits(groups, shared_.table.size(), [&](size_t number) {
        for (; number < shared_.table.size(); number += Doorbell::kBits)
            poll_if_working(shared_.table[number]);
    });
}

void ShmLink::end_round() noexcept {
    shared_.polls_left_in_round = kPollsPerRound;
    delete_all(shared_.closed);
    const size_t polled_count = std::max(shared_.polled.size(), kFewConnections);
    for (ShmConnection& connection : shared_.polled) park_or_unpark(connection, polled_count);
    armed_this_round_ = false;

    // Any peer can clear the doorbell, so one parked connection is looked at even without it.
    if (!shared_.table.empty()) poll_if_working(shared_.table[++rounds_ % shared_.table.size()]);
}

// Each poll checks every polled connection. So the more there are, the sooner an idle one is parked, and
// among many a single frame does not unpark one.
void ShmLink::park_or_unpark(ShmConnection& connection, size_t polled_count) noexcept {
    const size_t rounds_to_park = std::max<size_t>(kIdleRoundsToPark * kFewConnections / polled_count, 1);
    const bool was_busy = connection.was_busy();
    const unsigned idle_rounds = connection.count_idle_round();
    if (!connection.parked()) {
        const bool alone = &shared_.polled.front() == &shared_.polled.back();
        if (idle_rounds >= rounds_to_park && !alone) park(connection);
    } else if (idle_rounds > 0) {
        shared_.polled.remove(connection);
    } else if (!armed_this_round_ && (was_busy || polled_count == kFewConnections)) {
        shared_.wake(); // its peer will stop ringing, so nobody may stay asleep
        connection.set_parked(false);
    }
}

void ShmLink::park(ShmConnection& connection) noexcept {
    connection.set_parked(true);
    newly_parked_.move_to_back(connection);
}

void ShmLink::arm() noexcept {
    shared_.wake_set.for_each_ready([&](void* connection) {
        if (!connection) return shared_.wake_event.clear();
        static_cast<ShmConnection*>(connection)->discard_wakeups();
    });
    for (ShmConnection& connection : shared_.polled) {
        if (!connection.parked()) {
            park(connection);
        } else if (!connection.has_work()) {
            shared_.polled.remove(connection);
        }
    }
    if (!newly_parked_.empty()) timerfd_settime(sweep_timer_.get(), 0, &kSweepAfterParking, nullptr);
    while (!newly_parked_.empty()) to_sweep_.push_back(newly_parked_.pop_front());

    shared_.armed = armed_this_round_ = true;
    sleeps_ = std::max(sleeps_ + 1, 1U);
    poll_rung(shared_.doorbell.set_sleep_and_take_groups(sleeps_));
}

TimePoint ShmLink::service(TimePoint now) noexcept {
    shared_.service_set.for_each_ready([&](void* connection) {
        if (connection) return static_cast<ShmConnection*>(connection)->on_socket_event();
        uint64_t expirations = 0;
        if (read(sweep_timer_.get(), &expirations, sizeof expirations) > 0) sweep_parked();
    });
    if (now >= next_check_) {
        next_check_ = now + kCheckInterval;
        check_connections();
    }
    if (!shared_.retrying.empty() && now >= next_retry_) retry_handshakes(now);
    return std::min(
        {next_check_, shared_.invitations.expire(now), shared_.retrying.empty() ? kNever : next_retry_});
}

void ShmLink::retry_handshakes(TimePoint now) noexcept {
    next_retry_ = now + kRetryInterval;
    for (size_t left = shared_.retrying.size(); left > 0; --left)
        shared_.retrying.pop_front().on_socket_event();
}

void ShmLink::check_connections() noexcept {
    for (ShmConnection* connection : shared_.table) {
        if (connection) connection->trim();
        poll_if_working(connection);
    }
    for (size_t left = std::min(shared_.open.size(), kProcessesPerCheck); left > 0; --left) {
        shared_.open.move_to_back(shared_.open.front());
        shared_.open.back().check_peer_process();
    }
    shared_.unread_segments.remove_if([](const Socket& socket) { return !socket.has_unread_output(); });
    wake_if_working();
}

void ShmLink::sweep_parked() noexcept {
    while (!to_sweep_.empty()) poll_if_working(&to_sweep_.pop_front());
    wake_if_working();
}

void ShmLink::wake_if_working() noexcept {
    for (const ShmConnection& connection : shared_.polled) {
        if (connection.has_work()) return shared_.wake();
    }
}

void ShmLink::report(Statistics& statistics) const {
    statistics.add("shm_polled_rings", shared_.polled.size());
}

} // namespace ibx::shm
