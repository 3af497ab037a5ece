#include "link/verbs/udcm/transport.h"

#include "support/failure.h"
#include "support/log.h"

namespace ibx::verbs::udcm {
namespace {

using namespace std::chrono_literals;

constexpr Duration kReopenPause = 500ms;
constexpr Duration kSlowLookup = 100ms;
constexpr int kRestPerLookup = 4; // times as long as it took

// RoCE v2 over IPv4 puts its IP header in the last 20 bytes of the room for a GRH.
bool names_source(Bytes route_header, const Address& source) {
    constexpr size_t kIpv4SourceOffset = 32;
    if (route_header.empty()) return false;
    const ibv_gid gid = gid_of(source);
    const Bytes whole = std::as_bytes(std::span(gid.raw));
    return std::ranges::equal(route_header.subspan(offsetof(ibv_grh, sgid), whole.size()), whole) ||
           (source.family() == AF_INET &&
            std::ranges::equal(route_header.subspan(kIpv4SourceOffset, sizeof(in_addr)),
                               whole.last(sizeof(in_addr))));
}

} // namespace

Transport::Transport(const Port& own_port, const TableChoice& table_choice, const FdSet& watcher, void* note)
    : port(own_port),
      choice(table_choice),
      watcher_(watcher),
      note_(note),
      qp_(std::in_place, port, choice, watcher, note),
      locator_(qp_->locator()) {}

const PortTables& Transport::tables() const {
    if (!qp_) fail(FI_ENODEV, port.device, " has stopped working");
    return qp_->tables();
}

std::optional<Way> Transport::way(const Address& local, const Address& remote,
                                  TrafficClass traffic_class) const noexcept {
    const PortTables::Gid* gid = qp_ ? qp_->tables().find(local) : nullptr;
    if (!gid) return std::nullopt;
    return Way{qp_->tables().path(*gid, remote, traffic_class), remote.locator().qp_num};
}

// A host that is down would otherwise keep the service thread in the kernel for most of the time.
bool Transport::resolve(Way& way, const Address& remote) noexcept try {
    const TimePoint start = now();
    std::erase_if(silent_neighbours_, [&](const auto& entry) { return entry.second <= start; });
    if (silent_neighbours_.contains(remote.ip())) return false;
    way.handle = qp_->create_address_handle(way.path);
    const Duration spent = now() - start;
    if (!way.handle && spent >= kSlowLookup) silent_neighbours_[remote.ip()] = start + kRestPerLookup * spent;
    return way.handle != nullptr;
} catch (const std::bad_alloc&) {
    return false;
}

Transport::Outcome Transport::send(const Message& message, Way& way) noexcept {
    if (!qp_ || (!way.handle && !resolve(way, message.destination))) return Outcome::no_route;
    if (!qp_->send(message, way.handle, way.qp_num)) return Outcome::no_room;
    ++counts.sent;
    return Outcome::sent;
}

void Transport::follow_locator() noexcept {
    if (std::exchange(locator_, qp_->locator()) == qp_->locator()) return;
    log::error(port.device,
               " has given this process another LID or queue pair, so no new peer can reach its ",
               "endpoints by the names that they have; open new ones, or restart the job");
}

bool Transport::tend(TimePoint now) noexcept try {
    if (!qp_ && now < reopen_at_) return false;
    if (!qp_) qp_.emplace(port, choice, watcher_, note_);
    qp_->tend();
    follow_locator();
    return true;
} catch (const std::exception& caught) {
    log::print(qp_ ? log::Level::warning : log::Level::info, "taking no connection requests on ", port.device,
               " for now: ", caught.what());
    qp_.reset();
    reopen_at_ = now + kReopenPause;
    return false;
}

// Answers go to the LID in the packet. On RoCE they go to the address in the message, which must therefore be
// the packet's too.
bool Transport::has_true_addresses(const Message& message, const Datagram& datagram) const {
    const PortTables& own = qp_->tables();
    return datagram.sender && own.find(message.destination) &&
           (!own.is_roce() || names_source(datagram.route_header, message.source));
}

bool Transport::receive(std::optional<Arrival>& arrival) noexcept {
    arrival.reset();
    const std::optional<Datagram> datagram = qp_ ? qp_->receive() : std::nullopt;
    if (!datagram) return false;
    std::optional<Message> message = Message::decode(datagram->payload);
    if (!message || !has_true_addresses(*message, *datagram)) {
        ++counts.dropped;
        if (Message::is_of_other_version(datagram->payload) && !std::exchange(told_of_other_version_, true))
            log::error("ignoring a connection request on ", port.device, ": ", kOtherVersion);
        return true;
    }
    message->source =
        message->source.with_locator({datagram->sender.qp_num, datagram->sender.lid, locator_.pkey});
    message->destination = message->destination.with_locator(locator_);
    arrival = {*message, datagram->service_level};
    return true;
}

} // namespace ibx::verbs::udcm
