#pragma once

#include <istream>
#include <optional>

#include "memory/pages.h"
#include "support/handles.h"

// Looks up this process's mappings in /proc/self/maps, so that the cache keeps only memory whose loss the
// kernel reports.
namespace ibx {

// One entry in the kernel's list of a process's mappings.
struct MappedArea {
    PageRange pages;
    bool private_anonymous;

    bool operator==(const MappedArea&) const = default;
};

// Reads on in the text of /proc/PID/maps to the area that holds `address`.
std::optional<MappedArea> scan_for_area(std::istream& maps, uintptr_t address);

class OwnMappings {
public:
    OwnMappings();

    // The whole areas that `pages` lies in, if all of them are private and anonymous. Files and shared
    // memory can lose their pages with no event, as when a hole is punched.
    std::optional<PageRange> anonymous_around(PageRange pages) const;

    std::optional<MappedArea> area_at(uintptr_t address) const;

private:
    UniqueFd maps_;
};

} // namespace ibx
