#include "harness/mapping.h"

#include <sys/mman.h>

namespace ibx::test {

Mapping::Mapping(size_t size, void* at) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED_NOREPLACE : 0);
    void* start = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    check_system(start == MAP_FAILED ? -1 : 0);
    Buffer::operator=({static_cast<uint8_t*>(start), size});
}

Mapping::~Mapping() { munmap(data(), size()); }

} // namespace ibx::test
