#include "link/verbs/cm/reaper.h"

#include <array>
#include <condition_variable>

#include "link/verbs/fork_guard.h"
#include "support/threads/fork.h"
#include "support/threads/signals.h"
#include "support/threads/thread.h"

namespace ibx::verbs {
namespace {

// While ids are queued, one thread is kept free for them, since the others may be stuck in the kernel.
class Reaper {
public:
    // False if there is no thread, and none can be started.
    bool take(IdResources& resources) noexcept {
        const std::lock_guard lock(mutex_);
        keep_one_thread_free();
        if (threads_ == 0) return false;
        waiting_.push_back(resources);
        if (resources.id) resources.port = ntohs(rdma_get_src_port(resources.id));
        ++holders_of(resources.port);
        work_.notify_one();
        return true;
    }

    void await(uint16_t port, Duration patience) noexcept {
        std::unique_lock lock(mutex_);
        released_.wait_for(lock, patience, [&] { return holders_of(port) == 0; });
    }

private:
    static constexpr unsigned kMostThreads = 128;
    static constexpr Duration kLinger = std::chrono::milliseconds(100);

    // Ports share counts, which at worst makes a bounded wait longer.
    unsigned& holders_of(uint16_t port) { return port_holders_[port % port_holders_.size()]; }

    void keep_one_thread_free() noexcept try {
        if (threads_ > busy_ || threads_ == kMostThreads) return;
        start_thread("ibx reaper", [this] { run(); });
        ++threads_;
    } catch (const std::exception&) { // the existing threads will get to the queue
    }

    void run() {
        std::unique_lock lock(mutex_);
        while (work_.wait_for(lock, kLinger, [&] { return !waiting_.empty(); })) {
            IdResources* resources = &waiting_.pop_front();
            const uint16_t port = resources->port;
            ++busy_;
            if (!waiting_.empty()) keep_one_thread_free();
            lock.unlock();
            delete resources;
            lock.lock();
            --busy_;
            if (--holders_of(port) == 0) released_.notify_all();
        }
        --threads_;
    }

    std::mutex mutex_;
    std::condition_variable work_;
    std::condition_variable released_;
    List<IdResources> waiting_;
    unsigned threads_ = 0;
    unsigned busy_ = 0;
    std::array<unsigned, 1024> port_holders_{};
};

Reaper* reaper() noexcept try {
    return teardown_may_block() ? &per_process<Reaper>() : nullptr;
} catch (const std::bad_alloc&) {
    return nullptr;
}

} // namespace

IdResources::~IdResources() {
    const NoSigpipe no_sigpipe;
    qp.reset();
    const ForkGuard guard;
    if (id) rdma_destroy_id(id);
}

void reap(IdResources* resources) noexcept {
    Reaper* const taker = resources->id || resources->qp ? reaper() : nullptr;
    if (!taker || !taker->take(*resources)) delete resources;
}

void await_reaping_of(uint16_t port, Duration patience) noexcept {
    if (Reaper* const taker = reaper()) taker->await(port, patience);
}

[[gnu::weak]] bool teardown_may_block() noexcept { return true; }

} // namespace ibx::verbs
