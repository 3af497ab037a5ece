#pragma once

#include <deque>
#include <unordered_map>

#include "link/rails/rail.h"

// The ways from this worker's rails to another host's ports, and which of them work. All channels to a host
// share that knowledge, so a cut is found, probed and reported once.
namespace ibx::rails {

using Rails = std::deque<Rail>;
using RouteSet = uint64_t; // a bit for each route of a host
static_assert(kMostRails * kMostRails <= 64);

enum class Verdict { open, alive, silent };

// From one rail to one remote port. It is probed by a connect to port 0, which the peer's kernel refuses at
// once. So the answer says nothing of the peer's process, and needs nothing of it.
class Route final : public QpOwner {
public:
    Route(Rail& from, const PortInfo& to) : rail(from), remote(to) {}
    ~Route();

    // Whether the host has answered since then. Call it again and again while in doubt; that keeps a probe
    // out.
    Verdict ask(TimePoint since, TimePoint now) noexcept;
    void note_answer() noexcept;
    // Traffic avoids it from here on, until a probe is answered.
    void note_silence() noexcept;
    // The peer has been reached in another way, so silence here is the route's fault and worth a log line.
    void blame() { blamed_ = silent_; }
    void tend(TimePoint now) noexcept;

    bool is_usable() const { return likely && !silent_ && !reported_ && rail.is_usable(); }
    bool is_reported() const { return reported_; }
    bool needs_tending() const { return (silent_ && likely) || reported_ || probes_[0] || probes_[1]; }
    // Smaller is worth trying sooner.
    int doubt() const { return !likely * 4 + silent_ * 2 + !is_usable(); }
    unsigned gigabits() const;

    Rail& rail;
    const PortInfo remote;
    RouteSet bit = 0;
    uint8_t port_index = 0;
    bool possible = false; // the two ports have a transport and an address family in common
    bool likely = false;   // and probably a network

private:
    void on_event(const LinkEvent& event) noexcept override;
    void probe(TimePoint now) noexcept;
    void send_probe(verbs::LaneHandle& slot, TimePoint now) noexcept;

    bool silent_ = false;
    bool blamed_ = false;
    bool reported_ = false;                   // until it has been repaired and has rested
    std::array<verbs::LaneHandle, 2> probes_; // the second is in case the first is merely lost
    TimePoint probed_at_{};
    TimePoint answered_at_{};
    TimePoint unanswered_since_ = kNever;
    Rest rest_;
};

class RemoteHost : public Hook<>, public std::enable_shared_from_this<RemoteHost> {
public:
    using Index = std::unordered_map<Address, RemoteHost*>;

    RemoteHost(Rails& rails, std::span<const PortInfo> ports, size_t most_stripes, Index& index);
    ~RemoteHost();

    // They are in the order of preference.
    std::span<const std::unique_ptr<Route>> routes() const { return routes_; }
    Route& route(const Rail& rail, size_t port_index) const;
    std::optional<size_t> port_at(const Address& address) const;
    bool has_ports(std::span<const PortInfo> ports) const;
    bool has_choice() const { return !std::has_single_bit(possible); }

    void tend(TimePoint now) noexcept; // which may be its end
    void let_go() noexcept { self_.reset(); }
    // Brings `best` and `stripes` up to date.
    void plan() noexcept;

    bool in_use = true; // by a channel that is awake, since the last tend()
    RouteSet possible = 0;
    RouteSet best = 0;    // for frames; empty if no route is usable
    RouteSet stripes = 0; // for large transfers; empty unless there are two or more

private:
    std::vector<std::unique_ptr<Route>> routes_;
    Index& index_;
    // A cut is watched for a while after the last channel, so that the next does not report it again.
    std::shared_ptr<RemoteHost> self_;
    TimePoint last_used_{};
    uint8_t most_stripes_;
};

// Finds hosts by their first port. Channels own them.
class RemoteHosts {
public:
    RemoteHosts(Rails& rails, const Settings& settings)
        : rails_(rails), most_stripes_(settings.rails.value_or(2)) {}

    ~RemoteHosts() {
        for (RemoteHost& host : with_choice) host.let_go();
    }

    // The host as it has described itself.
    std::shared_ptr<RemoteHost> with_ports(std::span<const PortInfo> ports);
    // For a request that came from there through that rail. It is all that is known until the host says more.
    std::shared_ptr<RemoteHost> of_caller(const Address& address, const Rail& rail);
    // For a first contact. A host that is not known yet is taken to number its ports as this one does.
    std::shared_ptr<RemoteHost> to_dial(const Address& address);

    // Call at each tick for a host that is in use. One whose peers are all dormant is left alone.
    void watch(RemoteHost& host) noexcept;

    List<RemoteHost> with_choice; // and in use or in trouble

private:
    std::shared_ptr<RemoteHost> watched(RemoteHost& host);
    std::shared_ptr<RemoteHost> make(std::span<const PortInfo> ports, bool is_firsthand);

    Rails& rails_;
    const size_t most_stripes_;
    RemoteHost::Index index_;
};

} // namespace ibx::rails
