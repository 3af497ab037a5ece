#pragma once

#include <atomic>
#include <optional>

#include "completion/wakeup.h"
#include "support/runtime.h"

namespace ibx {

// A completion counter's values. Each change wakes its waiters. Its worker's lock guards it.
struct Counter {
    uint64_t successes = 0;
    uint64_t errors = 0;
    std::optional<Wakeup> wakeup;
    TimePoint last_error_at{};

    void count(bool success) {
        if (success) {
            ++successes;
        } else {
            ++errors;
            last_error_at = now();
        }
        changed();
    }
    void changed() {
        if (wakeup) wakeup->signal();
    }

    // A region belongs to no worker, so where a domain has several, any of them may count a write to it. This
    // needs no lock then, and leaves the count for collect().
    void count_region_write() noexcept {
        if (!has_many_workers) return count(true);
        ++region_writes_;
        if (awaits_region_write_ && awaits_region_write_.exchange(false)) region_written_->signal();
    }
    // Before `successes` is used.
    void collect() {
        if (region_writes_ == 0) return;
        successes += region_writes_.exchange(0);
        changed();
    }
    // Before the last collect() ahead of a sleep.
    void arm_for_region_writes() {
        if (!region_written_) return;
        region_written_->clear();
        awaits_region_write_ = true;
    }
    void open_wakeup(std::span<const int> link_fds) {
        if (has_many_workers && !region_written_) region_written_.emplace();
        wakeup.emplace(link_fds);
        if (!region_written_) return;
        try {
            wakeup->also_watch(*region_written_);
        } catch (...) {
            wakeup.reset();
            throw;
        }
        awaits_region_write_ = true; // a thread may be asleep on its wait set
    }

    bool has_many_workers = false;

private:
    std::atomic<uint64_t> region_writes_ = 0;
    std::atomic<bool> awaits_region_write_ = false;
    std::optional<EventFd> region_written_;
};

} // namespace ibx
