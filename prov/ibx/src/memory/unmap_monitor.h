#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "memory/mappings.h"

// The process's one userfaultfd and its thread, which tell the registration caches what has been unmapped.
namespace ibx {

// A userfaultfd that reports unmapped, moved and discarded pages, and no faults. Throws a Failure with
// the remedy if the kernel has none for this process.
UniqueFd open_userfaultfd();

// Keeps a journal of the watched ranges that lose their pages, which each cache reads at its own pace.
// The thread that unmaps sleeps until the event is read, so the monitor's thread never allocates, frees
// or waits for a cache.
class UnmapMonitor {
public:
    using Position = uint64_t;
    static constexpr PageRange kEverything{0, UINTPTR_MAX};
    static constexpr size_t kJournalLength = 4096;

    // The process's monitor. Null, after one warning, if it cannot have one.
    static UnmapMonitor* instance();

    // False if the pages are not private anonymous memory, or another userfaultfd has them.
    bool watch(PageRange pages) const;

    // True if no unmap is under way, so that the journal has every range that the caller may have been given
    // anew.
    bool settled() const noexcept;

    Position position() const noexcept { return written_; }

    // The next lost range, and kEverything for a reader that fell too far behind.
    std::optional<PageRange> next(Position& reader) const noexcept {
        if (!reading_ && reader == written_) return std::nullopt;
        return next_under_lock(reader);
    }

private:
    void start();
    void read_events() noexcept;
    std::optional<PageRange> next_under_lock(Position& reader) const noexcept;

    std::once_flag started_;
    UniqueFd events_;
    OwnMappings mappings_;
    std::atomic<bool> running_ = false;
    const unsigned* thread_count_ = nullptr;

    mutable std::mutex mutex_;
    std::atomic<bool> reading_ = false; // an unmap may have returned that is not yet written
    std::atomic<Position> written_ = 0;
    std::array<PageRange, kJournalLength> journal_;
};

} // namespace ibx
