#include "memory/unmap_monitor.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "support/failure.h"
#include "support/log.h"
#include "support/threads/fork.h"
#include "support/threads/thread.h"

namespace ibx {
namespace {

UnmapMonitor::Loss loss_in(const uffd_msg& message) {
    if (message.event == UFFD_EVENT_REMAP) {
        return {{message.arg.remap.from, message.arg.remap.from + message.arg.remap.len}, true};
    }
    return {{message.arg.remove.start, message.arg.remove.end}, message.event != UFFD_EVENT_REMOVE};
}

// glibc keeps this count for debuggers. Null with any other C library.
const unsigned* find_thread_count() { return static_cast<unsigned*>(dlsym(RTLD_DEFAULT, "__nptl_nthreads")); }

} // namespace

UniqueFd open_userfaultfd() {
    UniqueFd events(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    uffdio_api api{.api = UFFD_API,
                   .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                               UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP};
    if (events && ioctl(events.get(), UFFDIO_API, &api) == 0) return events;
    fail(FI_ENOSYS, "userfaultfd is not available (", std::strerror(errno),
         "), so buffers are copied or registered anew for each transfer; it takes Linux 5.11 or later with "
         "write-protect support, and a seccomp profile that allows the call");
}

UnmapMonitor* UnmapMonitor::instance() {
    auto& monitor = per_process<UnmapMonitor>();
    std::call_once(monitor.started_, &UnmapMonitor::start, &monitor);
    return monitor.running_ ? &monitor : nullptr;
}

void UnmapMonitor::start() try {
    events_ = open_userfaultfd();
    thread_count_ = find_thread_count();
    start_thread("ibx unmap", [this] {
        running_ = true;
        running_.notify_one();
        pollfd interest{.fd = events_.get(), .events = POLLIN};
        while (poll(&interest, 1, -1) < 0 || interest.revents == POLLIN) read_events();
    });
    // A thread may unmap memory as it starts, so nothing is watched until then.
    running_.wait(false);
} catch (const Failure& failure) {
    log::warning(failure.what());
}

void UnmapMonitor::read_events() noexcept {
    std::array<uffd_msg, 16> messages;
    const std::lock_guard lock(mutex_);
    reading_ = true;
    const ssize_t bytes = read(events_.get(), messages.data(), sizeof messages);
    for (ssize_t i = 0; i < bytes / ssize_t{sizeof(uffd_msg)}; ++i) {
        journal_[written_ % kJournalLength] = loss_in(messages[i]);
        ++written_;
    }
    reading_ = false;
}

// Write-protect mode with nothing protected gives the events and never a fault. Whole areas are
// watched because watching a part splits the area, and the application's mremap of it would then fail.
bool UnmapMonitor::subscribe(const MappedArea& area) const {
    if (!area.private_anonymous) return false;
    uffdio_register request{.range = {area.pages.start, area.pages.size()}, .mode = UFFDIO_REGISTER_MODE_WP};
    if (ioctl(events_.get(), UFFDIO_REGISTER, &request) != 0) return false;
    // shmat replaces memory with no event. The kernel refuses a segment here unless it has huge pages, and
    // those show by having no zero page.
    return request.ioctls & (1 << _UFFDIO_ZEROPAGE);
}

// Subscribes to all areas before that one.
const MappedArea* UnmapMonitor::first_refused(const MappedAreas& areas) const {
    const auto found = std::ranges::find_if(areas, [&](const MappedArea& area) { return !subscribe(area); });
    return found == areas.end() ? nullptr : &*found;
}

UnmapMonitor::Watch UnmapMonitor::watch(PageRange pages, uint64_t& scans) {
    if (const auto areas = mappings_.query(pages))
        return areas->empty() || first_refused(*areas) ? Watch::refused : Watch::watched;
    const std::lock_guard lock(known_mutex_);
    const std::optional<Watch> known = recall(pages);
    return known ? *known : learn(pages, scans);
}

// A watched area is trusted until the journal says that it was unmapped. The kernel confirms the rest.
std::optional<UnmapMonitor::Watch> UnmapMonitor::recall(PageRange pages) {
    const bool journal_is_whole = settled();
    while (const auto lost = next(known_position_)) {
        if (lost->unmapped) known_.forget(lost->pages);
    }
    bool all_known = true;
    while (KnownArea* area = known_.first_in(pages)) {
        if (!area->watched) {
            const bool holds = area->private_anonymous ? ++area->refusals < kRefusalsBetweenScans
                                                       : mappings_.has_file_at(area->pages);
            if (holds) return Watch::refused;
            known_.forget(area->pages);
            return std::nullopt;
        }
        all_known = all_known && area->pages.start <= pages.start && (!journal_is_whole || subscribe(*area));
        pages.start = area->pages.end;
    }
    if (!all_known || pages.start < pages.end) return std::nullopt;
    return journal_is_whole ? Watch::watched : Watch::unsure;
}

UnmapMonitor::Watch UnmapMonitor::learn(PageRange pages, uint64_t& scans) {
    ++scans;
    MappedAreas areas = OwnMappings::scan(pages);
    if (areas.empty()) return Watch::refused;
    if (const MappedArea* refused = first_refused(areas)) {
        known_.remember(*refused, false);
        return Watch::refused;
    }
    // Only the caller's own pages stood still meanwhile: another thread may have replaced the rest
    // unreported. The kernel never joins watched memory to other memory, so a second scan gives bounds that
    // are true.
    if (!pages.contains({areas.front().pages.start, areas.back().pages.end})) {
        ++scans;
        areas = OwnMappings::scan(pages);
    }
    for (const MappedArea& area : areas) known_.remember(area, true);
    return Watch::watched;
}

// The kernel frees an address before it queues the event, so one thread can map and fill new memory there
// while another's munmap is still unreported. During that time the kernel fails every userfaultfd request
// with EAGAIN. Otherwise this empty request fails with EINVAL. An application with one thread cannot have the
// race, and skips the call.
bool UnmapMonitor::settled() const noexcept {
    if (thread_count_ && __atomic_load_n(thread_count_, __ATOMIC_ACQUIRE) == own_threads() + 1) return true;
    uffdio_writeprotect nothing{};
    return ioctl(events_.get(), UFFDIO_WRITEPROTECT, &nothing) < 0 && errno == EINVAL;
}

std::optional<UnmapMonitor::Loss> UnmapMonitor::next_under_lock(Position& reader) const noexcept {
    const std::lock_guard lock(mutex_);
    if (reader == written_) return std::nullopt;
    if (written_ - reader <= kJournalLength) return journal_[reader++ % kJournalLength];
    reader = written_;
    return Loss{kEverything, true};
}

} // namespace ibx
