#pragma once

#include <map>

#include "support/runtime.h"

// A queue of deadlines. It has no thread: its owner asks what is due.
namespace ibx {

// Timers in the order in which they fall due. Only making one allocates.
template <typename Owner>
class Timers {
    using Map = std::multimap<TimePoint, Owner*>;

public:
    class Timer {
    public:
        Timer(Timers& timers, Owner& owner) : map_(timers.map_), place_(map_.emplace(kNever, &owner)) {}
        Timer(const Timer&) = delete;
        ~Timer() { map_.erase(place_); }

        void set(TimePoint due) noexcept {
            if (due == place_->first) return;
            auto node = map_.extract(place_);
            node.key() = due;
            place_ = map_.insert(std::move(node));
        }

    private:
        Map& map_;
        typename Map::iterator place_;
    };

    TimePoint next_due() const { return map_.empty() ? kNever : map_.begin()->first; }
    // The owner of the earliest timer if that is due, or null. It stays due until it is set again.
    Owner* due(TimePoint now) const { return next_due() <= now ? map_.begin()->second : nullptr; }

private:
    Map map_;
};

} // namespace ibx
