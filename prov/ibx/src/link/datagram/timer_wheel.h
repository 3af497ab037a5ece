#pragma once

#include <array>
#include <cassert>

#include "support/list.h"
#include "support/runtime.h"

namespace ibx::datagram {

struct Timed;

// Timers that cost the same however many there are, and need no clock to be set. Time is counted in ticks.
template <typename Owner>
class TimerWheel {
public:
    static constexpr unsigned kLongest = 127; // ticks

    explicit TimerWheel(Duration tick) : tick_(tick) {}

    void set(Owner& owner, unsigned ticks) {
        assert(ticks >= 1 && ticks <= kLongest);
        slots_[(position_ + ticks) % slots_.size()].move_to_back(owner);
    }
    // Whether advance() is due within a tick, and so needs no reminder of a timer that is set now.
    bool is_ticking() const { return stride_ == 1; }

    // Calls `expire` for each timer that is due. A late call counts for no more than next_due() asked for,
    // so time stands still while the process is stopped.
    void advance(TimePoint now, auto expire) {
        if (stride_ == 0) last_tick_ = now;
        const unsigned ticks = std::min<int64_t>((now - last_tick_) / tick_, stride_);
        if (ticks > 0) last_tick_ = now;
        for (unsigned left = ticks; left > 0; --left) {
            Slot& due = slots_[++position_ % slots_.size()];
            idle_ticks_ = due.empty() ? idle_ticks_ + 1 : 0;
            while (!due.empty()) expire(due.pop_front());
            // That timer may have been set a moment ago, and must not be charged for the rest of the pause.
            if (idle_ticks_ == 0) return;
        }
    }

    TimePoint next_due() {
        stride_ = 1;
        if (idle_ticks_ >= kTicksBeforeRest) {
            while (stride_ <= kLongest && slots_[(position_ + stride_) % slots_.size()].empty()) ++stride_;
        }
        if (stride_ <= kLongest) return last_tick_ + stride_ * tick_;
        stride_ = 0;
        return kNever;
    }

private:
    using Slot = List<Owner, Timed>;

    static constexpr unsigned kTicksBeforeRest = 4; // so that steady traffic never has to remind it

    const Duration tick_;
    std::array<Slot, kLongest + 1> slots_;
    TimePoint last_tick_{};
    unsigned position_ = 0;
    unsigned stride_ = 0; // ticks until the next call; 0 if none is needed
    unsigned idle_ticks_ = kTicksBeforeRest;
};

} // namespace ibx::datagram
