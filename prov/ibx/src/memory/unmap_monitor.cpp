#include "memory/unmap_monitor.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <cstring>

#include "support/failure.h"
#include "support/log.h"
#include "support/threads/fork.h"
#include "support/threads/thread.h"

namespace ibx {
namespace {

PageRange lost_pages(const uffd_msg& message) {
    if (message.event == UFFD_EVENT_REMAP) {
        return {message.arg.remap.from, message.arg.remap.from + message.arg.remap.len};
    }
    return {message.arg.remove.start, message.arg.remove.end};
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
         "), so buffers are registered anew for each transfer; it takes Linux 5.11 or later with "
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
        journal_[written_ % kJournalLength] = lost_pages(messages[i]);
        ++written_;
    }
    reading_ = false;
}

// Write-protect mode with nothing protected gives the events and never a fault. Whole areas are
// watched because watching a part splits the area, and the application's mremap of it would then fail.
bool UnmapMonitor::watch(PageRange pages) const {
    const auto whole = mappings_.anonymous_around(pages);
    if (!whole) return false;
    uffdio_register request{.range = {whole->start, whole->size()}, .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(events_.get(), UFFDIO_REGISTER, &request) == 0;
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

std::optional<PageRange> UnmapMonitor::next_under_lock(Position& reader) const noexcept {
    const std::lock_guard lock(mutex_);
    if (reader == written_) return std::nullopt;
    if (written_ - reader <= kJournalLength) return journal_[reader++ % kJournalLength];
    reader = written_;
    return kEverything;
}

} // namespace ibx
