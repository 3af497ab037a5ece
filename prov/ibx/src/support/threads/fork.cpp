#include "support/threads/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <mutex>

#include "support/failure.h"

namespace ibx {
namespace {

constexpr int kMostFds = 1 << 20; // the kernel's default fs.nr_open

// Plain zeroed storage: the child handler may neither allocate nor wait.
uint64_t owned_fds[kMostFds / 64];
int highest_fd = 0;
unsigned generation = 0;
std::mutex registry_mutex;

List<ForkMark>& marks() {
    alignas(List<ForkMark>) static std::byte storage[sizeof(List<ForkMark>)];
    static auto* list = new (storage) List<ForkMark>;
    return *list;
}

void after_fork_in_child() {
    ++generation;
    while (!marks().empty()) marks().pop_front().raise_alarm();
    for (int word = 0; word <= highest_fd / 64; ++word) {
        for (uint64_t& bits = owned_fds[word]; bits; bits &= bits - 1)
            close(word * 64 + std::countr_zero(bits));
    }
    registry_mutex.unlock();
}

[[gnu::constructor]] void install_fork_handlers() {
    marks();
    pthread_atfork([] { registry_mutex.lock(); }, [] { registry_mutex.unlock(); }, after_fork_in_child);
}

} // namespace

void close_in_children(int fd, bool enable) noexcept {
    if (fd >= kMostFds) return;
    const std::lock_guard lock(registry_mutex);
    const uint64_t bit = uint64_t{1} << fd % 64;
    owned_fds[fd / 64] = enable ? owned_fds[fd / 64] | bit : owned_fds[fd / 64] & ~bit;
    if (fd > highest_fd) highest_fd = fd;
}

unsigned process_generation() noexcept { return generation; }

ForkMark::ForkMark(std::atomic<bool>* alarm) : alarm_(alarm) {
    const std::lock_guard lock(registry_mutex);
    marks().push_back(*this);
}

ForkMark::~ForkMark() {
    const std::lock_guard lock(registry_mutex);
    unlink();
}

void ForkMark::refuse_if_inherited() const {
    if (inherited())
        fail(FI_EOPBADSTATE, "this object belongs to the parent process; open a new fabric after fork");
}

void ForkMark::raise_alarm() const {
    if (alarm_) alarm_->store(true, std::memory_order_relaxed);
}

} // namespace ibx
