#include "memory/loan_allowance.h"

#include <sys/mman.h>

#include <array>
#include <fstream>
#include <mutex>

#include "memory/memlock.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"

namespace ibx {
namespace {

struct Spent {
    std::mutex mutex;
    LoanCost cost;
};

// A batch system sets the limit on a group above the process's own.
size_t lowest_limit(const std::string& root, std::string group, const char* file) {
    for (size_t lowest = SIZE_MAX;; group.resize(group.rfind('/'))) {
        if (size_t limit = 0; std::ifstream(root + group + file) >> limit) lowest = std::min(lowest, limit);
        if (group.find('/') == std::string::npos) return lowest;
    }
}

size_t usable_memory() {
    size_t bytes = sysconf(_SC_PHYS_PAGES) * page_size();
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        const std::string group = line.substr(std::min(line.find('/'), line.size()));
        if (line.starts_with("0::")) {
            bytes = std::min(bytes, lowest_limit("/sys/fs/cgroup", group, "/memory.max"));
        } else if (line.find(":memory:") != std::string::npos) {
            bytes = std::min(bytes, lowest_limit("/sys/fs/cgroup/memory", group, "/memory.limit_in_bytes"));
        }
    }
    return bytes;
}

// Nothing if they are more than `most`, or the range has a hole.
std::optional<size_t> absent_bytes(PageRange pages, size_t most) {
    std::array<unsigned char, 4096> states;
    size_t absent = 0;
    while (pages.start < pages.end) {
        const size_t count = std::min(states.size(), pages.size() / page_size());
        if (mincore(pages.data(), count * page_size(), states.data()) != 0) return std::nullopt;
        for (size_t page = 0; page < count; ++page) absent += states[page] & 1 ? 0 : page_size();
        if (absent > most) return std::nullopt;
        pages.start += count * page_size();
    }
    return absent;
}

} // namespace

LoanCost loan_allowance() {
    const Uncancellable uncancellable;
    static const size_t share = usable_memory() / std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L);
    return {memlock_limit().value_or(SIZE_MAX) / 4, share / 2};
}

bool LoanShare::take(PageRange pages, LoanCost allowance) {
    if (pages.end <= pages.start || pages.size() > allowance.pinned) return false;
    const std::optional<size_t> absent = absent_bytes(pages, allowance.made_resident);
    if (!absent) return false;
    Spent& spent = per_process<Spent>();
    const std::lock_guard lock(spent.mutex);
    const LoanCost total{spent.cost.pinned + pages.size(), spent.cost.made_resident + *absent};
    if (total.pinned > allowance.pinned || total.made_resident > allowance.made_resident) return false;
    spent.cost = total;
    cost_ = {pages.size(), *absent};
    return true;
}

LoanShare::~LoanShare() {
    if (cost_.pinned == 0) return;
    Spent& spent = per_process<Spent>();
    const std::lock_guard lock(spent.mutex);
    spent.cost.pinned -= cost_.pinned;
    spent.cost.made_resident -= cost_.made_resident;
}

} // namespace ibx
