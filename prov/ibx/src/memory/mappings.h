#pragma once

#include <optional>
#include <vector>

#include "memory/pages.h"
#include "support/handles.h"

// Looks up this process's mappings in /proc/self/maps, so that the cache keeps only memory whose loss the
// kernel reports.
namespace ibx {

// One entry in the kernel's list of a process's mappings.
struct MappedArea {
    PageRange pages;
    // Files and shared memory can lose their pages with no event, as when a hole is punched. MAP_HUGETLB
    // counts as a file: a page that stays pinned is missing from the pool, so a later fault or fork could
    // fail.
    bool private_anonymous;

    bool operator==(const MappedArea&) const = default;
};

// The areas that a range lies in, in order. Empty if a part of it is not mapped.
using MappedAreas = std::vector<MappedArea>;

class OwnMappings {
public:
    OwnMappings();

    // std::nullopt before Linux 6.11.
    std::optional<MappedAreas> query(PageRange pages) const;

    // For any kernel, but its cost grows with the number of mappings.
    static MappedAreas scan(PageRange pages);

    // Whether one area has exactly these bounds, and a file behind it. This takes no scan.
    bool has_file_at(PageRange area) const;

private:
    UniqueFd maps_;
    UniqueFd files_;
};

} // namespace ibx
