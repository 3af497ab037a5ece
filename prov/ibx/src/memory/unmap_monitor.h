#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "memory/known_areas.h"

// The process's userfaultfds and their thread, which tell the registration caches what has been unmapped.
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
    // Nothing tells when another userfaultfd lets go of an area, so every so many misses look again.
    static constexpr unsigned kRefusalsBetweenScans = 1024;

    struct Loss {
        enum class Kind : uint8_t {
            unmapped,
            discarded, // and still watched
            unknown,   // nobody watched them for a moment, or the journal has run over
        };

        PageRange pages;
        Kind kind;
    };

    enum class Watch : uint8_t {
        watched,
        refused, // not private anonymous memory, or another userfaultfd has it
        unsure,  // for now, as an unmap is under way
    };

    // The process's monitor. Null, after one warning, if it cannot have one.
    static UnmapMonitor* instance();

    // Adds to `scans` how often it had to read /proc/self/maps.
    Watch watch(PageRange pages, uint64_t& scans);

    // True if no unmap is under way, so that the journal has every range that the caller may have been given
    // anew.
    bool settled() const noexcept;

    Position position() const noexcept { return written_; }

    // The next lost range, and kEverything for a reader that fell too far behind.
    std::optional<Loss> next(Position& reader) const noexcept {
        if (!reading_ && reader == written_) return std::nullopt;
        return next_under_lock(reader);
    }

    // Guarded pages are watched too, by a userfaultfd of their own. A thread that takes any of them away
    // sleeps until let_go(), so that their registrations can be revoked first. guard() is false unless the
    // kernel reports every loss of them, as it does for private anonymous memory only. These two throw
    // bad_alloc.
    bool guard(PageRange pages);
    void unguard(PageRange pages);
    // Whether a discard of any of them may have been reported, and be still to happen.
    bool may_yet_be_discarded(PageRange pages) const noexcept;
    // The revoker waits here for such a thread. let_go() takes what this gives, and says which pages were
    // lost. If the revoker blocks for a second in between, the thread goes on, and the answer is kEverything.
    uint64_t await_guarded_loss() noexcept;
    PageRange let_go(uint64_t turn) noexcept;

private:
    void start();
    void run() noexcept;
    void read_events() noexcept;
    bool revoker_is_working() const noexcept;
    void let_go_unrevoked(uint64_t turn) noexcept;
    PageRange read_guarded_loss() noexcept;
    void record(Loss loss) noexcept;
    MappedAreas areas_of(PageRange pages) const;
    std::optional<Loss> next_under_lock(Position& reader) const noexcept;
    bool subscribe(const MappedArea& area) const;
    const MappedArea* first_refused(const MappedAreas& areas) const;
    std::optional<Watch> recall(PageRange pages);
    Watch learn(PageRange pages, uint64_t& scans);

    std::once_flag started_;
    UniqueFd events_;
    UniqueFd guarded_events_;
    UniqueFd overdue_; // an eventfd, readable from let_go_unrevoked() until let_go()
    std::atomic<bool> has_guarded_ = false;
    std::atomic<uint64_t> guarded_losses_ = 0;
    UniqueFd revoker_state_; // its `stat` file in /proc; `mutex_` guards this
    OwnMappings mappings_;
    std::atomic<bool> running_ = false;
    const unsigned* thread_count_ = nullptr;

    // Only for a kernel that cannot be asked about one address. The monitor's thread never takes this lock.
    std::mutex known_mutex_;
    KnownAreas known_;
    Position known_position_ = 0;

    mutable std::mutex mutex_;
    std::atomic<bool> reading_ = false; // an unmap may have returned that is not yet written
    std::atomic<Position> written_ = 0;
    std::array<Loss, kJournalLength> journal_;
};

} // namespace ibx
