#include "link/rails/remote_host.h"

#include <rdma/fi_errno.h>

#include "link/port_choice.h"
#include "link/rails/rail_choice.h"

namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSilenceOfACut = 500ms;
constexpr Duration kShortestProbePause = 200ms;
constexpr Duration kProbeLife = 1s;
constexpr Duration kLongestProbePause = 8s;
constexpr Duration kWatchedUnused = 10min;

bool has_one_route(const Address& address) {
    return address.is_loopback() || address.is_any() || address.is_link_local();
}

// A port knows the length of its first subnet only. IPv6 subnets are all but always a /64.
bool shares_subnet(const Port& port, const Address& remote) {
    const std::optional<Address> own = rail_address(port, remote.family());
    if (!own) return false;
    return Subnet(*own, *own == port.addresses.front() ? port.prefix_length : 64).contains(remote);
}

PortInfo like(const Port& port, const Address& address) {
    return {{address.family(), address.ip(), 0}, gigabits_of(port), transport_of(port)};
}

// base + (to - from), as whole numbers.
Address shifted(const Address& base, const Address& from, const Address& to) {
    Address::Ip ip = base.ip();
    int carry = 0;
    for (size_t at = ip.size(); at-- > 0; carry >>= 8) {
        carry += ip[at] + to.ip()[at] - from.ip()[at];
        ip[at] = carry;
    }
    return {base.family(), ip, 0};
}

} // namespace

Route::~Route() {
    if (reported_) rail.end_trouble(false);
}

unsigned Route::gigabits() const { return std::min(gigabits_of(rail.port), remote.gigabits); }

void Route::probe(TimePoint now) noexcept {
    probes_ = {};
    probed_at_ = now;
    send_probe(probes_[0], now);
}

void Route::send_probe(verbs::LaneHandle& slot, TimePoint now) noexcept {
    if (!rail.port.uses_rdma_cm) return; // then no kernel answers for a host
    try {
        const Address any = Address::any(remote.address.family());
        // Datagrams are open where queue pairs are scarce, and a request for them needs none.
        if (datagram::DatagramLink* const datagrams = rail.datagrams()) {
            slot = datagrams->connect(any, remote.address, kUnknownChannel, {});
        } else {
            slot = rail.open().connect(any, remote.address, kUnknownChannel, {});
        }
        slot->owner = static_cast<QpOwner*>(this);
        unanswered_since_ = std::min(unanswered_since_, now);
    } catch (const std::exception& caught) {
        log::info("cannot probe ", remote.address.host(), ": ", caught.what());
    }
}

void Route::on_event(const LinkEvent& event) noexcept {
    const int code = event.connection->fault.code;
    probes_[event.connection == probes_[1].get()].reset();
    if (code == FI_ECONNREFUSED) return note_answer();
    // A failure of this side's own is no evidence.
    if (code != FI_ETIMEDOUT && code != FI_EHOSTUNREACH) unanswered_since_ = kNever;
}

Verdict Route::ask(TimePoint since, TimePoint now) noexcept {
    // A subnet administrator that is slow to give a route must not be asked for more.
    if (probes_[0] && probes_[0]->awaits_turn_or_route()) probed_at_ = now;
    const bool awaited = !probes_[0] && answered_at_ < since;
    if (now - probed_at_ >= (awaited ? kShortestProbePause : kProbeLife)) probe(now);
    const bool is_late = probes_[0] && unanswered_since_ != kNever && now - probed_at_ >= kShortestProbePause;
    if (is_late && !probes_[1] && !silent_) send_probe(probes_[1], now);
    if (std::max(unanswered_since_, since) <= now - kSilenceOfACut) return Verdict::silent;
    return answered_at_ >= since ? Verdict::alive : Verdict::open;
}

void Route::note_answer() noexcept {
    answered_at_ = now();
    unanswered_since_ = kNever;
    if (silent_ && reported_) rest_.on_repaired(answered_at_);
    silent_ = blamed_ = false;
}

void Route::note_silence() noexcept {
    if (std::exchange(silent_, true) || probes_[0]) return;
    probed_at_ = {};
    if (reported_) rest_.on_lost(now());
}

void Route::tend(TimePoint now) noexcept {
    const Duration silence = now - std::min(unanswered_since_, now);
    if (blamed_ && silence >= kSilenceOfACut && !rail.is_just_back(now) && !std::exchange(reported_, true)) {
        rest_.on_lost(now);
        rail.add_trouble(
            remote.address.host(),
            " does not answer through it, so traffic takes another; check the cables at both ends");
    }
    if (reported_ && !silent_ && rest_.is_over(now)) {
        reported_ = false;
        rail.end_trouble(true);
    }
    if (now - probed_at_ < kProbeLife) return;
    probes_ = {};
    if (silent_ && likely && !rail.is_out() && now - probed_at_ >= std::min(silence / 2, kLongestProbePause))
        probe(now);
}

// A route is likely to work within a subnet. Ports that have no partner in theirs are taken to be routed, and
// paired in their order. So are the two first ports, the endpoints' own, unless another rail is nearer.
RemoteHost::RemoteHost(Rails& rails, std::span<const PortInfo> ports, size_t most_stripes, Index& index)
    : index_(index), most_stripes_(most_stripes) {
    for (Rail& rail : rails) {
        for (size_t at = 0; at < ports.size(); ++at) {
            const PortInfo& port = ports[at];
            Route& route = *routes_.emplace_back(std::make_unique<Route>(rail, port));
            const auto reaches_port = [&](const Rail& any) { return shares_subnet(any.port, port.address); };
            const auto is_reached = [&](const PortInfo& any) {
                return shares_subnet(rail.port, any.address);
            };
            const bool routed =
                std::ranges::none_of(rails, reaches_port) && std::ranges::none_of(ports, is_reached);
            const bool is_first = rail.index == 0 && at == 0;
            route.port_index = at;
            route.possible =
                is_first || (rail_address(rail.port, port.address.family()) &&
                             transport_of(rail.port) == port.transport && !has_one_route(port.address));
            route.likely = route.possible && (reaches_port(rail) || (routed && rail.index == at) ||
                                              (is_first && std::ranges::none_of(rails, reaches_port)));
        }
    }
    const Route& first = **std::ranges::find_if(routes_, [](const auto& route) { return route->likely; });
    std::ranges::stable_sort(routes_, {}, [&](const std::unique_ptr<Route>& route) {
        const bool alike = route->remote.transport == first.remote.transport &&
                           are_alike(route->gigabits(), first.gigabits());
        return std::tuple(!route->likely, !alike, route->rail.index != route->port_index,
                          route->rail.index + route->port_index);
    });
    for (size_t at = 0; at < routes_.size(); ++at) {
        routes_[at]->bit = RouteSet{1} << at;
        if (routes_[at]->possible) possible |= routes_[at]->bit;
    }
    plan();
}

RemoteHost::~RemoteHost() {
    const auto first =
        std::ranges::find_if(routes_, [](const auto& route) { return route->port_index == 0; });
    const auto entry = index_.find((*first)->remote.address);
    if (entry != index_.end() && entry->second == this) index_.erase(entry);
}

Route& RemoteHost::route(const Rail& rail, size_t port_index) const {
    return **std::ranges::find_if(routes_, [&](const std::unique_ptr<Route>& route) {
        return &route->rail == &rail && route->port_index == port_index;
    });
}

std::optional<size_t> RemoteHost::port_at(const Address& address) const {
    for (const auto& route : routes_) {
        if (route->remote.address.same_host(address)) return route->port_index;
    }
    return std::nullopt;
}

bool RemoteHost::has_ports(std::span<const PortInfo> ports) const {
    size_t count = 0;
    for (const auto& route : routes_) {
        if (route->port_index >= ports.size() || route->remote != ports[route->port_index]) return false;
        count += route->rail.index == 0;
    }
    return count == ports.size();
}

void RemoteHost::tend(TimePoint now) noexcept {
    for (const auto& route : routes_) route->tend(now);
    plan();
    const bool was_in_use = std::exchange(in_use, false);
    if (was_in_use) last_used_ = now;
    const bool is_recent = now < last_used_ + kWatchedUnused;
    if (!was_in_use && !(is_recent && std::ranges::any_of(routes_, &Route::needs_tending))) unlink();
    const bool has_cut = std::ranges::any_of(routes_, &Route::is_reported);
    self_ = has_cut && is_recent ? shared_from_this() : nullptr;
}

// A route is striped if both of its ports have speed to spare. So two ports can feed one that is twice as
// fast.
void RemoteHost::plan() noexcept {
    std::array<unsigned, kMostRails> used_here{}, used_there{};
    const Route* first = nullptr;
    stripes = 0;
    for (const auto& route : routes_) {
        if (!route->is_usable() || std::popcount(stripes) == most_stripes_) continue;
        if (!first) first = route.get();
        unsigned &here = used_here[route->rail.index], &there = used_there[route->port_index];
        const unsigned spare = std::min(gigabits_of(route->rail.port) - here, route->remote.gigabits - there);
        if (route->remote.transport != first->remote.transport || !are_alike(spare, first->gigabits()))
            continue;
        here += spare;
        there += spare;
        stripes |= route->bit;
    }
    best = first ? first->bit : 0;
    if (stripes == best) stripes = 0;
}

void RemoteHosts::watch(RemoteHost& host) noexcept {
    host.in_use = true;
    if (host.linked() || !host.has_choice()) return;
    host.plan(); // rails may have come and gone meanwhile
    with_choice.push_back(host);
}

std::shared_ptr<RemoteHost> RemoteHosts::watched(RemoteHost& host) {
    watch(host);
    return host.shared_from_this();
}

std::shared_ptr<RemoteHost> RemoteHosts::make(std::span<const PortInfo> ports, bool is_firsthand) {
    const auto known = index_.find(ports.front().address);
    if (known != index_.end() && known->second->has_ports(ports)) return watched(*known->second);
    auto host = std::make_shared<RemoteHost>(rails_, ports, most_stripes_, index_);
    if (is_firsthand || known == index_.end()) index_[ports.front().address] = host.get();
    watch(*host);
    return host;
}

std::shared_ptr<RemoteHost> RemoteHosts::with_ports(std::span<const PortInfo> ports) {
    return make(ports, true);
}

std::shared_ptr<RemoteHost> RemoteHosts::of_caller(const Address& address, const Rail& rail) {
    return make(std::array{like(rail.port, address)}, false);
}

std::shared_ptr<RemoteHost> RemoteHosts::to_dial(const Address& address) {
    const auto on_subnet =
        std::ranges::find_if(rails_, [&](const Rail& rail) { return shares_subnet(rail.port, address); });
    const Rail& partner = on_subnet == rails_.end() ? rails_.front() : *on_subnet;
    std::vector ports{like(partner.port, address)};
    if (const auto known = index_.find(ports.front().address); known != index_.end())
        return watched(*known->second);
    const std::optional<Address> from = rail_address(partner.port, address.family());
    for (const Rail& rail : rails_) {
        const std::optional<Address> to = rail_address(rail.port, address.family());
        if (from && to && &rail != &partner && !has_one_route(address))
            ports.push_back(like(rail.port, shifted(address, *from, *to)));
    }
    return make(ports, false);
}

} // namespace ibx::rails
