#pragma once

#include "link/rails/rail.h"

// How many of a link's channels may hold RC queue pairs. The others use datagrams, or wait their turn.
namespace ibx::rails {

class Channel;
struct Connected;

class Quota {
public:
    // `sharers` counts the quotas of the domain's workers, among them this one while it lasts.
    Quota(const Settings& settings, size_t max_qp, std::atomic<size_t>& sharers);
    Quota(const Quota&) = delete;
    ~Quota() { --sharers_; }

    // FI_IBX_MAX_CONNECTIONS, or an equal part of what suits the adapter.
    size_t bound() const;
    size_t held() const { return held_; }
    bool has_room() const { return held_ < ceiling(); }
    // While busy peers are waiting for room, it is not for one that has just given it up, nor for a newcomer.
    bool has_room_for(bool busy_peer, TimePoint now) const {
        return has_room() && (busy_peer || now >= reserved_until_);
    }
    void reserve_for_the_busy(TimePoint now);
    // How many have to go, for that many more to fit.
    size_t excess(size_t wanted) const { return held_ + wanted - std::min(held_ + wanted, ceiling()); }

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
        if (now >= lowered_until_) lowered_to_ = SIZE_MAX;
    }

    List<Channel, Connected> holders; // the next to be asked to give way comes first
    uint64_t refusals = 0;

private:
    size_t ceiling() const { return std::min(bound(), lowered_to_); }

    const std::optional<size_t> chosen_bound_;
    const size_t domains_share_;
    std::atomic<size_t>& sharers_;
    size_t lowered_to_ = SIZE_MAX;
    size_t held_ = 0;
    TimePoint lowered_until_{};
    TimePoint reserved_until_{};
    TimePoint last_turn_{};
};

} // namespace ibx::rails
