#pragma once

#include <cassert>
#include <cstdint>
#include <utility>

// One connection's flow control. A data frame spends a credit, and every frame returns the credits that are
// owed. So the peer never has more than a window of data frames in flight.
namespace ibx::verbs {

class Credits {
public:
    // A NOOP returns at least half a window, so no more than two can be on their way.
    static constexpr unsigned kNoopReserve = 2;

    Credits() = default;
    Credits(unsigned own_window, unsigned peer_window)
        : available_(peer_window),
          peer_window_(peer_window),
          granted_(own_window),
          noop_threshold_(half(own_window)),
          own_window_(own_window) {}

    bool can_send() const { return available_ > 0; }
    bool noop_due() const { return owed_ >= noop_threshold_; }

    // Each gives the credits that the frame returns.
    uint16_t send_data() {
        assert(can_send());
        --available_;
        return send_noop();
    }
    // While NOOPs are not allowed, only data may return credits.
    uint16_t send_notice() {
        if (noop_threshold_ <= own_window_) return send_data();
        --available_;
        return 0;
    }
    uint16_t send_noop() {
        granted_ += owed_;
        return std::exchange(owed_, 0);
    }

    // Each is false, and changes nothing, if the frame breaks the rules.
    bool receive_data(unsigned returned) {
        if (granted_ == 0 || !take_back(returned)) return false;
        --granted_;
        return true;
    }
    bool receive_noop(unsigned returned) { return returned >= half(peer_window_) && take_back(returned); }

    // There is room again for this many of the frames that arrived.
    void release(unsigned count) {
        owed_ += count;
        assert(granted_ + owed_ <= own_window_);
    }

    void allow_noops(bool allow) { noop_threshold_ = allow ? half(own_window_) : own_window_ + 1; }

    unsigned available() const { return available_; }
    unsigned peer_window() const { return peer_window_; }
    unsigned granted() const { return granted_; }
    unsigned owed() const { return owed_; }

private:
    static unsigned half(unsigned window) { return (window + 1) / 2; }

    bool take_back(unsigned returned) {
        if (available_ + returned > peer_window_) return false;
        available_ += returned;
        return true;
    }

    unsigned available_ = 0; // what this side may still send
    unsigned peer_window_ = 0;
    unsigned granted_ = 0; // what the peer may still send
    unsigned owed_ = 0;    // released here, and not yet returned
    unsigned noop_threshold_ = 1;
    unsigned own_window_ = 0;
};

} // namespace ibx::verbs
