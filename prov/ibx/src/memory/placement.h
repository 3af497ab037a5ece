#pragma once

#include <cstddef>
#include <optional>

#include "support/settings.h"

// Which NUMA node holds which pages. A node that is forbidden, full or without memory is no error:
// the kernel then picks another.
namespace ibx {

struct Locality;

// Where one device or link wants its buffers.
class Placement {
public:
    Placement() = default; // no preference
    Placement(const Locality& adapter, const Settings& settings);

    static Placement on_callers_node(); // needs no topology

    std::optional<unsigned> node() const { return node_; }

    // Call it before the range is touched. `start` is page-aligned.
    void bind(void* start, size_t size) const noexcept;

    // Moves the pages that exist and are not pinned, and leaves the range's policy alone.
    void move(const void* start, size_t size) const noexcept;

    // How much of a pinned range lies on other nodes than the adapter's. A long range is sampled.
    size_t far_bytes(const void* start, size_t size) const noexcept;

private:
    std::optional<unsigned> node_;
    std::optional<unsigned> adapter_node_;
};

} // namespace ibx
