#include "memory/known_areas.h"

namespace ibx {
namespace {

// Nothing reports the end of a refused area, so they could pile up. A process has at most 65,530 by default.
constexpr size_t kMostKnownAreas = 1 << 16;

} // namespace

void KnownAreas::remember(const MappedArea& area, bool watched) {
    if (by_end_.size() >= kMostKnownAreas) by_end_.clear();
    forget(area.pages);
    by_end_.emplace(area.pages.end, KnownArea{area, watched});
}

void KnownAreas::forget(PageRange pages) {
    KnownArea below{}, above{};
    while (const KnownArea* known = first_in(pages)) {
        if (known->pages.start < pages.start) below = *known;
        if (known->pages.end > pages.end) above = *known;
        by_end_.erase(uintptr_t{known->pages.end});
    }
    below.pages.end = pages.start;
    above.pages.start = pages.end;
    for (const KnownArea& rest : {below, above}) {
        if (rest.watched) by_end_.emplace(rest.pages.end, rest);
    }
}

KnownArea* KnownAreas::first_in(PageRange pages) {
    const auto found = by_end_.upper_bound(pages.start);
    if (found == by_end_.end() || pages.start >= pages.end) return nullptr;
    return found->second.pages.start < pages.end ? &found->second : nullptr;
}

} // namespace ibx
