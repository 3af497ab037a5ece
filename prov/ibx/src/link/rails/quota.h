#pragma once

#include "link/rails/rail.h"

// How many of a link's channels may hold RC queue pairs. The others use datagrams, or wait their turn.
namespace ibx::rails {

class Channel;
struct Connected;

// FI_IBX_MAX_CONNECTIONS, or what suits an adapter with that many queue pairs.
size_t most_connections(const Settings& settings, size_t max_qp);

class Quota {
public:
    explicit Quota(size_t bound) : bound_(bound), ceiling_(bound) {}

    size_t bound() const { return bound_; }
    size_t held() const { return held_; }
    bool has_room() const { return held_ < ceiling_; }
    // While busy peers are waiting for room, it is not for one that has just given it up, nor for a newcomer.
    bool has_room_for(bool busy_peer, TimePoint now) const {
        return has_room() && (busy_peer || now >= reserved_until_);
    }
    void reserve_for_the_busy(TimePoint now);
    // How many have to go, for that many more to fit.
    size_t excess(size_t wanted) const { return held_ + wanted - std::min(held_ + wanted, ceiling_); }

    void add() { ++held_; }
    void remove(TimePoint now) {
        --held_;
        last_turn_ = now;
    }
    // For a caller that has to have a queue pair. It waits for as long as others are being given up. If none
    // is, the bound gives way, since those that hold it may be waiting for this very caller.
    bool lets_in(TimePoint waiting_since, TimePoint now);

    // The adapter is full, perhaps with other processes' queue pairs, so the link makes do with fewer for a
    // while. That also leaves one for datagrams.
    void on_refusal(const Rail& rail, TimePoint now) noexcept;
    void tick(TimePoint now) {
        if (now >= lowered_until_) ceiling_ = bound_;
    }

    List<Channel, Connected> holders; // the next to be asked to give way comes first
    uint64_t refusals = 0;

private:
    const size_t bound_;
    size_t ceiling_;
    size_t held_ = 0;
    TimePoint lowered_until_{};
    TimePoint reserved_until_{};
    TimePoint last_turn_{};
};

} // namespace ibx::rails
