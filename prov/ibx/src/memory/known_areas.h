#pragma once

#include <map>

#include "memory/mappings.h"

// What scans of /proc/self/maps have shown, so that they need not be repeated.
namespace ibx {

struct KnownArea : MappedArea {
    bool watched;          // or else refused
    unsigned refusals = 0; // since the scan
};

// No two of its areas overlap.
class KnownAreas {
public:
    // It replaces what was known of those pages.
    void remember(const MappedArea& area, bool watched);

    // What is left of a watched area stays. If this throws, it has forgotten more than it had to.
    void forget(PageRange pages);

    // The first area that has a part in `pages`, or null.
    KnownArea* first_in(PageRange pages);

private:
    std::map<uintptr_t, KnownArea> by_end_;
};

} // namespace ibx
