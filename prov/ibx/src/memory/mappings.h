#pragma once

#include <optional>
#include <vector>

#include "memory/pages.h"
#include "support/handles.h"

// Looks up this process's mappings in /proc/self/maps, so that the cache keeps only memory whose loss the
// kernel reports.
namespace ibx {

enum class Backing : uint8_t {
    anonymous,      // and private
    anonymous_huge, // and private: its hugetlbfs file has no name or descriptor by which to cut it
    file,           // or shared memory. Its pages can go with no event, as when a hole is punched
};

// One entry in the kernel's list of a process's mappings.
struct MappedArea {
    PageRange pages;
    Backing backing;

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
    bool is_anonymous_huge(uintptr_t address) const;

    UniqueFd maps_;
    UniqueFd files_;
};

} // namespace ibx
