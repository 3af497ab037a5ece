#include "link/shm/shm_link.h"

#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <bit>

#include "link/shm/listener.h"
#include "link/shm/names.h"
#include "link/shm/sealed_memory.h"
#include "support/failure.h"
#include "support/log.h"

namespace ibx::shm {
namespace {

constexpr unsigned kIdleRoundsToPark = 64;
constexpr auto kTrimInterval = std::chrono::seconds(1);

// A writer does not fence for a polled connection, so it can miss the moment of parking while its frame
// is still on its way to the cache. One sweep, this much later, finds such a frame.
constexpr itimerspec kSweepAfterParking{.it_value = {.tv_nsec = 1'000'000}};

// Calls `visit` with the note of each ready descriptor.
void for_each_ready(const FdSet& set, auto visit) {
    constexpr int kAtOnce = 256;
    epoll_event ready[kAtOnce];
    const int count = epoll_wait(set.fd(), ready, kAtOnce, 0);
    for (int i = 0; i < count; ++i) visit(static_cast<ShmConnection*>(ready[i].data.ptr));
}

Socket dial_own_user(const Address& address) {
    Socket socket = Socket::dial(socket_name(address));
    if (!socket || socket.peer().uid == geteuid()) return socket;
    log::warning("ignoring the shared-memory listener at ", address, ": it belongs to user ",
                 socket.peer().uid);
    return {};
}

} // namespace

ShmLink::ShmLink(const Settings& settings, LinkKind kind)
    : doorbell_memory_(create_sealed("ibx-doorbell", Doorbell::kBytes)),
      doorbell_(map_sealed(doorbell_memory_, Doorbell::kBytes)),
      sweep_timer_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "creating a timer")),
      window_(std::min<size_t>(settings.credits.value_or(kSlots), kSlots)),
      kind_(kind) {
    wake_set_.add(own_bell_.fd());
    service_set_.add(sweep_timer_.get());
}

ShmLink::~ShmLink() {
    for (const Group& group : groups_) {
        for (ShmConnection& connection : group) connection.close();
    }
    free_retired();
}

ConnectionHandle ShmLink::connect(const Address& local, const Address& remote, Bytes greeting) {
    try {
        for (const Address& address : addresses_serving(remote, local)) {
            Socket socket = dial_own_user(address);
            if (socket) return connect_over(std::move(socket), local, remote, greeting);
        }
        return nullptr;
    } catch (const Failure& failure) {
        if (failure.code() != FI_EAGAIN) throw;
        Owned refused =
            create(Side::connector, Mapping(kSegmentBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS), local);
        refused->break_off(FI_EAGAIN, failure.what());
        return refused;
    }
}

ConnectionHandle ShmLink::connect_over(Socket socket, const Address& local, const Address& remote,
                                       Bytes greeting) {
    const UniqueFd segment = create_sealed("ibx-rings", kSegmentBytes);
    Owned connection = create(Side::connector, map_sealed(segment, kSegmentBytes), local);
    connection->attach(std::move(socket));

    Handshake request = handshake(Handshake::Kind::connect, *connection, greeting);
    request.source = local;
    request.destination = remote;
    if (!send_handshake(connection->socket(), request, std::array{doorbell_memory_.get(), segment.get()})) {
        connection->break_off(FI_ECONNREFUSED, "the listener closed the connection");
    }
    return connection;
}

ConnectionHandle ShmLink::accept(std::unique_ptr<Request> request, Bytes greeting) {
    auto& caller = static_cast<ShmRequest&>(*request);
    ReceivedHandshake& peer = caller.handshake;
    Owned connection = create(Side::acceptor, std::move(peer.segment), peer.destination);
    connection->attach(std::move(caller.socket));

    const Handshake reply = handshake(Handshake::Kind::accept, *connection, greeting);
    if (send_handshake(connection->socket(), reply, std::array{doorbell_memory_.get()})) {
        connection->come_up(peer);
    } else {
        connection->break_off(FI_ECONNRESET, "the peer gave up before it was accepted");
    }
    return connection;
}

ShmLink::Owned ShmLink::create(Side side, Mapping segment, const Address& local) {
    const uint8_t group = connections_made_++ % Doorbell::kGroups;
    Owned connection(new ShmConnection(*this, side, std::move(segment), local, group));
    groups_[group].push_back(*connection);
    return connection;
}

Handshake ShmLink::handshake(Handshake::Kind kind, const ShmConnection& connection, Bytes greeting) const {
    return {.kind = kind,
            .group = connection.group(),
            .window = window_,
            .canary = kind_ == LinkKind::shm ? canary_page_.canary() : Canary{},
            .greeting = {greeting.begin(), greeting.end()}};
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
    if (doorbell_.rung()) include_working(doorbell_.take_groups());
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

void ShmLink::include_working(uint32_t groups) noexcept {
    for (; groups != 0; groups &= groups - 1) {
        for (ShmConnection& connection : groups_[std::countr_zero(groups)]) {
            if (connection.has_work()) include(connection);
        }
    }
}

void ShmLink::attend(ShmConnection& connection) noexcept {
    include(connection);
    wake();
}

void ShmLink::end_round() noexcept {
    polls_left_in_round_ = kPollsPerRound;
    free_retired();
    for (ShmConnection& connection : polled_) review(connection);
    armed_this_round_ = false;

    // Any peer can clear the doorbell, so one parked connection is looked at even without it.
    Group& group = groups_[++rounds_ % Doorbell::kGroups];
    if (group.empty()) return;
    group.push_back(group.pop_front());
    if (group.back().has_work()) include(group.back());
}

void ShmLink::review(ShmConnection& connection) noexcept {
    const unsigned idle_rounds = connection.count_idle_round();
    if (!connection.parked()) {
        const bool alone = &polled_.front() == &polled_.back();
        if (idle_rounds >= kIdleRoundsToPark && !alone) park(connection);
    } else if (idle_rounds > 0) {
        PolledList::remove(connection);
    } else if (!armed_this_round_) {
        wake(); // from now on this peer wakes nobody
        connection.set_parked(false);
    }
}

void ShmLink::park(ShmConnection& connection) noexcept {
    connection.set_parked(true);
    newly_parked_ = true;
}

void ShmLink::arm() noexcept {
    for_each_ready(wake_set_, [&](const ShmConnection* connection) {
        connection ? connection->socket().discard_nudges() : own_bell_.clear();
    });
    for (ShmConnection& connection : polled_) {
        if (!connection.parked()) {
            park(connection);
        } else if (!connection.has_work()) {
            PolledList::remove(connection);
        }
    }
    if (std::exchange(newly_parked_, false))
        timerfd_settime(sweep_timer_.get(), 0, &kSweepAfterParking, nullptr);

    armed_ = armed_this_round_ = true;
    sleeps_ = std::max(sleeps_ + 1, 1U);
    include_working(doorbell_.set_sleep_and_take_groups(sleeps_));
}

void ShmLink::wake() noexcept {
    if (!std::exchange(armed_, false)) return;
    own_bell_.ring();
    doorbell_.end_sleep();
}

TimePoint ShmLink::service(TimePoint now) noexcept {
    for_each_ready(service_set_, [&](ShmConnection* connection) {
        if (connection) return connection->on_socket_event();
        uint64_t expirations = 0;
        if (read(sweep_timer_.get(), &expirations, sizeof expirations) > 0) sweep();
    });
    if (now >= next_trim_) {
        next_trim_ = now + kTrimInterval;
        for (const Group& group : groups_) {
            for (ShmConnection& connection : group) connection.trim();
        }
        sweep();
    }
    return next_trim_;
}

void ShmLink::sweep() noexcept {
    include_working(UINT32_MAX);
    for (const ShmConnection& connection : polled_) {
        if (connection.has_work()) return wake();
    }
}

// The batch in hand may point into it, so the next poll() frees it, by ending its round early.
void ShmLink::retire(ShmConnection& connection) noexcept {
    PolledList::remove(connection);
    Group::remove(connection);
    retired_.push_back(connection);
    polls_left_in_round_ = 1;
}

void ShmLink::free_retired() noexcept {
    for (const ShmConnection& connection : retired_) delete &connection;
}

void ShmLink::report(Statistics& statistics) const {
    size_t polled = 0;
    for ([[maybe_unused]] const ShmConnection& connection : polled_) ++polled;
    statistics.add("shm_polled_rings", polled);
}

} // namespace ibx::shm
