#include "memory/loan_allowance.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <fstream>
#include <mutex>
#include <span>

#include "memory/memlock.h"
#include "support/handles.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"

namespace ibx {
namespace {

using Residue = LoanShare::Residue;

struct Spent {
    std::mutex mutex;
    LoanCost cost;
    std::list<Residue> left_behind; // by loans that have ended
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

// The bytes that pinning would allocate, counted no further than just past `most`. It copies a page that has
// only been read, or that a fork has left shared. A process that has changed its user may not read the page
// map, so all its pages count.
size_t absent_bytes(const UniqueFd& page_map, PageRange pages, size_t most) {
    constexpr uint64_t kPresent = uint64_t{1} << 63;
    constexpr uint64_t kInFile = uint64_t{1} << 61;
    constexpr uint64_t kExclusive = uint64_t{1} << 56;
    std::array<uint64_t, 512> entries;
    size_t absent = 0;
    while (pages.start < pages.end && absent <= most) {
        const size_t wanted = std::min(entries.size(), pages.size() / page_size());
        const ssize_t bytes = pread(page_map.get(), entries.data(), wanted * sizeof(uint64_t),
                                    off_t(pages.start / page_size() * sizeof(uint64_t)));
        if (bytes <= 0) return absent + pages.size();
        for (const uint64_t entry : std::span(entries).first(bytes / sizeof(uint64_t))) {
            absent += (entry & kPresent) && (entry & (kInFile | kExclusive)) ? 0 : page_size();
            pages.start += page_size();
        }
    }
    return absent;
}

void refund_freed_residues(Spent& spent, const UniqueFd& page_map) {
    spent.left_behind.remove_if([&](const Residue& residue) {
        const bool is_freed = absent_bytes(page_map, residue.pages, residue.bytes) >= residue.bytes;
        if (is_freed) spent.cost.made_resident -= residue.bytes;
        return is_freed;
    });
}

} // namespace

LoanCost loan_allowance() {
    const Uncancellable uncancellable;
    static const size_t share = usable_memory() / std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L);
    return {memlock_limit().value_or(SIZE_MAX) / 4, share / 2};
}

bool LoanShare::take(PageRange pages, LoanCost allowance) {
    if (pages.end <= pages.start || pages.size() > allowance.pinned) return false;
    const Uncancellable uncancellable;
    if (msync(pages.data(), pages.size(), MS_ASYNC) != 0) return false; // it has a hole
    const UniqueFd page_map(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    const size_t absent = absent_bytes(page_map, pages, allowance.made_resident);
    Spent& spent = per_process<Spent>();
    const std::lock_guard lock(spent.mutex);
    const auto fits = [&] {
        return absent == 0 || spent.cost.made_resident + absent <= allowance.made_resident;
    };
    if (!fits()) refund_freed_residues(spent, page_map);
    if (!fits() || spent.cost.pinned + pages.size() > allowance.pinned) return false;
    if (absent > 0) residue_.push_back({pages, absent});
    spent.cost.pinned += pinned_ = pages.size();
    spent.cost.made_resident += absent;
    return true;
}

LoanShare::~LoanShare() {
    if (pinned_ == 0) return;
    Spent& spent = per_process<Spent>();
    const std::lock_guard lock(spent.mutex);
    spent.cost.pinned -= pinned_;
    if (may_be_resident_) spent.left_behind.splice(spent.left_behind.end(), residue_);
    if (!residue_.empty()) spent.cost.made_resident -= residue_.front().bytes;
}

} // namespace ibx
