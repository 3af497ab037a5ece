#pragma once

#include <cstddef>
#include <vector>

namespace ibx::sim {

// Holds the physical pages now behind a range, as a registration does, and reads them whatever becomes of the
// mapping. vmsplice() gives a pipe a reference to each page, and needs no privilege.
class PinnedPages {
public:
    // `start` and `size` are multiples of the page size, and the pages are present.
    PinnedPages(const std::byte* start, size_t size);
    PinnedPages(const PinnedPages&) = delete;
    PinnedPages& operator=(const PinnedPages&) = delete;
    ~PinnedPages();

    void read(const std::byte* address, std::byte* destination, size_t size) const;

private:
    const std::byte* start_;
    std::vector<int> pipes_;
};

} // namespace ibx::sim
