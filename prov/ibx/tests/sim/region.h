// Protection domains, memory regions, and the adapter's access to memory through them.
#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <span>
#include <vector>

#include "cuda/bus.h"
#include "sim/pinned_pages.h"

namespace ibx::sim {

struct ProtectionDomain : ibv_pd {
    size_t users = 0;
};

inline size_t& users_of(ibv_pd* domain) { return static_cast<ProtectionDomain*>(domain)->users; }

// Checked memory, valid until the lock is released.
struct Extent {
    std::byte* start;
    size_t size;
    const PinnedPages* pinned = nullptr;
    const cuda::model::Window* window = nullptr; // if so, `start` is a device address
};

using Extents = std::vector<Extent>;

// Nothing unless the keys are live, belong to the domain, cover the ranges and grant the access.
std::optional<Extents> local_extents(const ibv_pd* domain, std::span<const ibv_sge> entries, unsigned access);
std::optional<Extents> remote_extents(const ibv_pd* domain, const ibv_sge& range, unsigned access);

size_t total_size(std::span<const ibv_sge> entries);
inline Extents extents_of(std::vector<std::byte>& bytes) { return {{bytes.data(), bytes.size()}}; }
std::vector<std::byte> gather(const Extents& source);
// Copies until either side ends.
void copy(Extents source, Extents destination);

} // namespace ibx::sim
