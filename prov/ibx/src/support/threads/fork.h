#pragma once

#include <atomic>

#include "support/list.h"

// The fork handlers. A child closes ibx's descriptors at once, and cannot use its parent's objects.
namespace ibx {

// A child's copy of a socket would hide its parent's death, and its copy of a userfaultfd would block
// the parent's munmap. UniqueFd calls this; use it directly for a descriptor that a library owns.
void close_in_children(int fd, bool enable) noexcept;

// Grows by one in each forked child.
unsigned process_generation() noexcept;

// Tells an object that it is a copy in a forked child, where its threads, descriptors and mappings are
// gone. Such an object must be neither used nor destroyed.
class ForkMark : public Hook<> {
public:
    // In the child, `alarm` is also set, for a hot path that can afford no test of its own.
    explicit ForkMark(std::atomic<bool>* alarm = nullptr);
    ~ForkMark();

    bool inherited() const { return generation_ != process_generation(); }
    void refuse_if_inherited() const; // throws Failure
    void raise_alarm() const;

private:
    unsigned generation_ = process_generation();
    std::atomic<bool>* alarm_;
};

// The one T of this process, made on first use and again in a forked child. It is never destroyed,
// because static destructors run while libfabric still has objects open.
template <typename T>
T& per_process() {
    struct Instance {
        T value;
        unsigned generation = process_generation();
    };
    static std::atomic<Instance*> current;

    Instance* seen = current.load(std::memory_order_acquire);
    if (seen && seen->generation == process_generation()) return seen->value;
    auto* made = new Instance;
    if (current.compare_exchange_strong(seen, made)) return made->value;
    delete made;
    return seen->value;
}

} // namespace ibx
