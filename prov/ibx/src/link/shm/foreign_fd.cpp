#include "link/shm/foreign_fd.h"

#include <linux/close_range.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <deque>
#include <future>
#include <mutex>
#include <set>

#include "link/shm/sealed_memory.h"
#include "support/fork.h"
#include "support/thread.h"

namespace ibx::shm {
namespace {

constexpr size_t kMostStuckPerUser = 256;

// The kernel lets no socket linger for a thread that is exiting. So a second thread takes a copy into a
// descriptor table of its own, and exits once that copy is the last. Where one of these calls is denied,
// only the calling thread waits.
void close_without_lingering(UniqueFd fd) noexcept try {
    struct Steps {
        std::promise<void> copied, closed;
    };
    const auto steps = std::make_shared<Steps>();
    const std::future<void> copied = steps->copied.get_future();
    start_thread("ibx close", [steps, number = fd.get(), closed = steps->closed.get_future().share()] {
        if (syscall(SYS_close_range, 0, ~0U, CLOSE_RANGE_UNSHARE) == 0)
            syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getpid(), 0), number, 0);
        steps->copied.set_value();
        closed.wait();
    });
    copied.wait();
    fd = {};
    steps->closed.set_value();
} catch (const std::exception&) {
    // With no second thread, this one closes it and may wait.
}

class BackgroundCloser {
public:
    // If no thread can be started, the descriptor waits for the next one that can.
    void add(UniqueFd fd, std::optional<uid_t> sender) {
        {
            const std::lock_guard lock(mutex_);
            waiting_.push_back({std::move(fd), senders_.end()});
            if (sender) waiting_.back().sender = senders_.insert(*sender);
        }
        start_thread("ibx close", [this] { close_waiting(); });
    }

    size_t unfinished_of(uid_t sender) {
        const std::lock_guard lock(mutex_);
        return senders_.count(sender);
    }

private:
    struct Job {
        UniqueFd fd;
        std::multiset<uid_t>::iterator sender;
    };

    void close_waiting() {
        for (std::unique_lock lock(mutex_); !waiting_.empty();) {
            Job job = std::move(waiting_.front());
            waiting_.pop_front();
            lock.unlock();
            close_without_lingering(std::move(job.fd));
            lock.lock();
            if (job.sender != senders_.end()) senders_.erase(job.sender);
        }
    }

    std::mutex mutex_;
    std::deque<Job> waiting_;
    std::multiset<uid_t> senders_; // of each ForeignFd that is waiting or closing
};

void hand_to_closer(UniqueFd fd, std::optional<uid_t> sender) noexcept try {
    per_process<BackgroundCloser>().add(std::move(fd), sender);
} catch (const std::exception&) {
    // Either it waits for a later thread, or there was no memory to note it and it is closed.
}

} // namespace

void close_in_background(UniqueFd fd) noexcept { hand_to_closer(std::move(fd), std::nullopt); }

ForeignFd::~ForeignFd() {
    if (fd_ && !sealed_size(fd_)) hand_to_closer(std::move(fd_), sender_);
}

bool ForeignFd::welcome_from(uid_t sender) {
    return per_process<BackgroundCloser>().unfinished_of(sender) < kMostStuckPerUser;
}

} // namespace ibx::shm
