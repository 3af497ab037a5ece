#pragma once

#include <cerrno>
#include <map>

#include "memory/registration_cache.h"

namespace ibx::test {

constexpr size_t kPage = 4096;

// Counts pins against a limit as the kernel does, and notes the first word of each.
class FakeRegistrar final : public Registrar {
public:
    struct Pinned {
        void* start;
        size_t size;
        Access access;
        uint64_t first_word;
    };

    Pin pin(void* start, size_t size, Access access, uint64_t iova) noexcept override;
    void unpin(void* handle) noexcept override;

    size_t limit = SIZE_MAX;
    int error = ENOMEM; // beyond the limit
    size_t pinned_bytes = 0;
    uint32_t attempts = 0;
    std::map<uint32_t, Pinned> live; // by key
};

// A cache over a fake registrar.
struct Rig {
    explicit Rig(CacheLimits limits = {SIZE_MAX, SIZE_MAX}, const Placement& placement = {});

    // Takes a lease, gives it back, and says whether it was a hit.
    bool hits(const void* start, size_t size, Access access = Access::remote_read);
    uint64_t count(const char* name) const;

    FakeRegistrar registrar;
    RegistrationCache cache;
};

// Private anonymous memory, which a child inherits. With `at`, it replaces what is there.
std::byte* map_pages(size_t count, void* at = nullptr);

} // namespace ibx::test
