#include "link/verbs/udcm/manager.h"

#include "support/failure.h"
#include "support/net/subnet.h"
#include "support/net/unix_socket.h"
#include "support/threads/fork.h"
#include "support/threads/service.h"

namespace ibx::verbs::udcm {
namespace {

constexpr int kDatagramsPerVisit = 64; // so that a flood holds up nothing else
constexpr size_t kMostLingering = 4096;
constexpr uint16_t kFirstFreePort = 1024;
constexpr unsigned kPortAttempts = 1024;
constexpr uint32_t kPortStride = 157 << 8; // reaches every high byte, and leaves the low one
constexpr uint32_t kFirstCallingTurn = 128;
constexpr unsigned kSubnetPrefixLength = 64;

UniqueFd reserve(const Port& port, uint16_t number) {
    UniqueFd socket(checked(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "creating a socket"));
    shutdown(socket.get(), SHUT_RD);
    const UnixAddress name('\0' + concat("ibx/ports/", port.device, "/", port.number, "/", number));
    if (bind(socket.get(), name.get(), name.size()) == 0) return socket;
    if (errno != EADDRINUSE) fail_from_errno("reserving a port number");
    return {};
}

} // namespace

// The service thread's one task for all managers. It is never destroyed, since a task cannot leave the loop
// from within, and that is where the last user of a manager may go.
class Manager::Loop final : ibx::Service::Task {
public:
    Loop() { watched.add(wake_event.fd()); }

    std::mutex mutex;
    List<Manager> managers;
    FdSet watched;
    EventFd wake_event;
    TimePoint next_due = kNever;

private:
    TimePoint serve(TimePoint now, bool) noexcept override {
        const std::lock_guard lock(mutex);
        watched.for_each_ready([&](void* note) {
            if (!note) return wake_event.clear();
            static_cast<Manager*>(note)->has_input_ = true;
        });
        next_due = kNever;
        for (Manager& manager : managers) next_due = std::min(next_due, manager.serve(now));
        return next_due;
    }

    ibx::Service::Membership membership_{*this, watched};
};

Manager::Lock::Lock() noexcept : held_(per_process<Loop>().mutex) {}

// Whatever was done under the lock may have set a timer.
Manager::Lock::~Lock() {
    Loop& loop = per_process<Loop>();
    for (const Manager& manager : loop.managers) {
        if (manager.timers_.next_due() >= loop.next_due) continue;
        loop.next_due = manager.timers_.next_due();
        loop.wake_event.signal();
    }
}

std::shared_ptr<Manager> Manager::of(const Port& port, const Settings& settings) {
    Loop& loop = per_process<Loop>();
    std::shared_ptr<Manager> found;
    const Lock lock;
    for (Manager& manager : loop.managers) {
        const Transport& its = manager.transport_;
        if (its.port.device != port.device || its.port.number != port.number ||
            its.choice != TableChoice(settings))
            continue;
        if ((found = manager.weak_from_this().lock())) return found;
    }
    found.reset(new Manager(port, settings), [](Manager* manager) {
        std::optional<Lock> held; // which is held already if memory runs out here
        if (manager->is_listed_) held.emplace();
        delete manager;
    });
    loop.managers.push_back(*found);
    found->is_listed_ = true;
    loop.wake_event.signal();
    return found;
}

Manager::Manager(const Port& port, const Settings& settings)
    : transport_(port, TableChoice(settings), per_process<Loop>().watched, this),
      calling_turn_(kFirstCallingTurn) {}

// Nobody will repeat a disconnect, but each goes once. A peer that misses it learns from its keepalive.
Manager::~Manager() {
    bool is_moving = transport_.flush();
    for (auto& [key, exchange] : exchanges_) {
        if (is_moving && exchange.owes_first_disconnect()) exchange.on_timer();
        if (is_moving && exchange.owes_first_disconnect()) is_moving = transport_.flush();
        if (is_moving && exchange.owes_first_disconnect()) exchange.on_timer();
    }
    if (is_moving) transport_.flush();
    per_process<Loop>().wake_event.signal(); // so that the loop forgets these timers
}

// Port numbers

// The first is the low 16 bits of the QP number, which the adapter's other processes are unlikely to have,
// even those in other network namespaces. An IPv4 name needs the low byte to stay.
uint16_t Manager::next_port(sa_family_t family, uint32_t& turn) const {
    for (;;) {
        const uint32_t step = turn++;
        const auto port =
            uint16_t(transport_.locator().qp_num + step * kPortStride + (family == AF_INET ? 0 : step >> 8));
        if (port >= kFirstFreePort) return port;
    }
}

std::pair<Address, UniqueFd> Manager::claim(const Address& address) {
    const Port& port = transport_.port;
    if (!address.is_any() && !transport_.tables().find(address)) {
        fail(FI_EADDRNOTAVAIL, "listening at ", address, ": it is no address of ", domain_name(port),
             "; ibx_info lists the addresses of RDMA adapters");
    }
    const Address located = address.with_locator(transport_.locator());
    if (address.port() != 0 && !located.name_holds_locator()) {
        fail(FI_EOPNOTSUPP, "listening at ", address,
             ": without rdma_cm, an IPv4 endpoint cannot choose its port; ",
             "leave the port at 0 and pass on the name from fi_getname, or provide /dev/infiniband/rdma_cm");
    }
    if (address.port() != 0) return {located, reserve(port, address.port())};
    for (unsigned attempt = 0; attempt < kPortAttempts; ++attempt) {
        const uint16_t number = next_port(address.family(), listening_turn_);
        if (UniqueFd socket = reserve(port, number)) return {located.with_port(number), std::move(socket)};
    }
    fail(FI_EADDRINUSE, "no port is free on ", domain_name(port), "; close some endpoints",
         address.family() == AF_INET ? ", since without rdma_cm a process has only 252 IPv4 ports" : "");
}

bool Manager::listen(Service service, const Listening& listening) {
    return listeners_.emplace(std::pair(service, listening.address.port()), listening).second;
}

void Manager::stop_listening(Service service, uint16_t port) noexcept {
    const auto node = listeners_.extract({service, port});
    for (Exchange& exchange : node.mapped().inbox->exchanges) {
        const Message& own = exchange.own();
        if (!exchange.is_unread_request() || own.service != service || own.source.port() != port) continue;
        exchange.reject({}, kRejectedForNoListener);
        release(exchange);
    }
}

// Exchanges

void Manager::require_within_reach(const Address& local, const Address& remote) const {
    constexpr uint16_t kPartitionBits = 0x7fff;
    const Locator own = transport_.locator(), theirs = remote.locator();
    if (!theirs) {
        fail(FI_EADDRNOTAVAIL, "its address names no queue pair, and ", domain_name(transport_.port),
             " connects without rdma_cm; use the name exactly as fi_getname wrote it, and if the peer has "
             "rdma_cm, set FI_IBX_RDMA_CM=0 there");
    }
    if (remote.family() != AF_IB) return;
    if ((own.pkey ^ theirs.pkey) & kPartitionBits) {
        fail(FI_EADDRNOTAVAIL, "it is in the partition ", hex(theirs.pkey), " and this process in ",
             hex(own.pkey), "; set the same FI_IBX_PKEY on both");
    }
    if (!Subnet(local, kSubnetPrefixLength).contains(remote)) {
        fail(FI_EADDRNOTAVAIL, "it is in another InfiniBand subnet than ", domain_name(transport_.port),
             "; name ports of one subnet in FI_IBX_DEVICES, or configure IPoIB");
    }
}

Exchange& Manager::dial(Service service, const Address& local, const Address& remote,
                        TrafficClass traffic_class) {
    require_within_reach(local, remote);
    const std::optional<Way> way = transport_.way(local, remote, traffic_class);
    if (!way)
        fail(FI_EHOSTUNREACH, domain_name(transport_.port), " has stopped working, or has lost ",
             local.host());
    const uint16_t port = local.port() != 0 ? local.port() : next_port(local.family(), calling_turn_);
    Message outline{
        .type = MessageType::request,
        .service = service,
        .from_caller = true,
        .source = local.with_port(port).with_locator(transport_.locator()).with_token(Token::none),
        .destination = remote,
        .type_of_service = traffic_class.type_of_service};
    for (;;) {
        outline.id = random_bits();
        const auto [place, is_new] =
            exchanges_.try_emplace({outline.id, true}, transport_, timers_, outline, *way);
        if (is_new) return place->second;
    }
}

void Manager::release(Exchange& exchange) noexcept {
    exchange.release();
    if (exchange.is_finished()) return destroy(exchange);
    if (!exchange.own().from_caller) linger(exchange);
}

// Callers who are refused leave records behind, so those are bounded.
void Manager::linger(Exchange& exchange) noexcept {
    lingering_.push_back(exchange);
    if (++lingering_count_ > kMostLingering) destroy(lingering_.front());
}

void Manager::destroy(const Exchange& exchange) noexcept {
    lingering_count_ -= exchange.Hook<Lingering>::linked();
    exchanges_.erase({exchange.own().id, exchange.own().from_caller});
}

void Manager::destroy_if_finished(const Exchange& exchange) noexcept {
    if (exchange.is_finished()) destroy(exchange);
}

// Messages

TimePoint Manager::serve(TimePoint now) noexcept {
    if (std::exchange(has_input_, false) || now >= transport_.next_look()) {
        if (!transport_.tend(now)) {
            for (auto& [key, exchange] : exchanges_) exchange.forget_address_handle();
        }
        std::optional<Arrival> arrival;
        int room = kDatagramsPerVisit;
        for (; room > 0 && transport_.receive(arrival); --room) {
            if (arrival) on_arrival(*arrival);
        }
        has_input_ = room == 0;
    }
    if (has_input_) return now; // an answer may be waiting, so nothing is repeated yet
    while (Exchange* exchange = timers_.due(now)) {
        exchange->on_timer();
        destroy_if_finished(*exchange);
    }
    return std::min(timers_.next_due(), transport_.next_look());
}

void Manager::on_arrival(const Arrival& arrival) noexcept {
    const Message& message = arrival.message;
    if (const auto found = exchanges_.find({message.id, !message.from_caller}); found != exchanges_.end()) {
        Exchange& exchange = found->second;
        if (!exchange.is_with(message)) return void(++transport_.counts.dropped);
        const bool was_unread = exchange.is_unread_request();
        exchange.on_message(message);
        if (was_unread && !exchange.is_unread_request()) return linger(exchange);
        return destroy_if_finished(exchange);
    }
    if (message.type == MessageType::request) return on_new_request(arrival);
    ++transport_.counts.dropped;
    if (message.type == MessageType::disconnect)
        answer_without_record(arrival, message.answer(MessageType::disconnected));
    if (message.type == MessageType::reply && message.service == Service::connected)
        answer_without_record(arrival, message.answer(MessageType::disconnect));
}

// A request that finds the backlog full is not rejected, since a copy of it might be taken later. Its caller
// is told to go on repeating it.
void Manager::on_new_request(const Arrival& arrival) noexcept try {
    const Message& request = arrival.message;
    const auto found = listeners_.find({request.service, request.destination.port()});
    const Address* at = found == listeners_.end() ? nullptr : &found->second.address;
    if (!at || at->family() != request.destination.family() ||
        !(at->is_any() || at->same_host(request.destination))) {
        Message reject = request.answer(MessageType::reject);
        reject.reason = kRejectedForNoListener;
        return answer_without_record(arrival, reject);
    }
    const Listening& listening = found->second;
    if (listening.inbox->waiting >= listening.backlog)
        return answer_without_record(arrival, request.answer(MessageType::pending));
    const TrafficClass traffic_class{uint8_t(listening.service_level.value_or(arrival.service_level)),
                                     uint8_t(listening.type_of_service.value_or(request.type_of_service))};
    if (const std::optional<Way> way = transport_.way(request.destination, request.source, traffic_class)) {
        exchanges_.try_emplace({request.id, false}, transport_, timers_, *way, request)
            .first->second.report_to(*listening.inbox, nullptr);
    }
} catch (const std::exception&) {
    ++transport_.counts.dropped; // the caller will repeat it
}

void Manager::answer_without_record(const Arrival& arrival, const Message& answer) noexcept {
    const TrafficClass traffic_class{arrival.service_level, arrival.message.type_of_service};
    if (std::optional<Way> way = transport_.way(answer.source, answer.destination, traffic_class))
        transport_.send(answer, *way);
}

} // namespace ibx::verbs::udcm
