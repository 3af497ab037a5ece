#include "fixtures.h"

#include <sys/mman.h>

#include <cstring>

#include "support/failure.h"

namespace ibx::test {

Registrar::Pin FakeRegistrar::pin(void* start, size_t size, Access access, uint64_t) noexcept {
    const uint32_t key = ++attempts;
    if (size > limit - pinned_bytes) return {.error = error};
    pinned_bytes += size;
    Pinned& pinned = live[key] = {start, size, access};
    std::memcpy(&pinned.first_word, start, sizeof pinned.first_word);
    return {reinterpret_cast<void*>(uintptr_t{key}), {key, key}};
}

void FakeRegistrar::unpin(void* handle) noexcept {
    pinned_bytes -= live.extract(reinterpret_cast<uintptr_t>(handle)).mapped().size;
}

Rig::Rig(CacheLimits limits, const Placement& placement)
    : cache(registrar, placement, Settings::defaults(), limits) {}

bool Rig::hits(const void* start, size_t size, Access access) {
    const uint32_t before = registrar.attempts;
    if (!cache.acquire(start, size, access)) ibx::fail(FI_ENOMEM, "no lease");
    return registrar.attempts == before;
}

uint64_t Rig::count(const char* name) const {
    Statistics statistics;
    cache.report(statistics);
    return statistics.find(name).value();
}

std::byte* map_pages(size_t count, void* at) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    void* start = mmap(at, count * kPage, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) fail_from_errno("mmap");
    return static_cast<std::byte*>(start);
}

} // namespace ibx::test
