#include "link/shm/sealed_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "link/shm/layout.h"
#include "support/failure.h"

namespace ibx::shm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// Freeing pages takes time, and a file can hold any number beyond its end. One huge page is allowed for.
bool holds_few_pages(const struct stat& file) {
    const size_t page = getpagesize();
    return static_cast<size_t>(file.st_blocks) * 512 <= kSegmentBytes + page * page / sizeof(void*);
}

size_t largest_file() {
    rlimit limit{RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    return limit.rlim_cur;
}

// Past the limit the kernel would raise SIGXFSZ.
void require_file_size(size_t size) {
    if (size <= largest_file()) return;
    fail(EFBIG, "shared memory takes a file of ", (size + 1023) / 1024,
         " KiB; raise the limit on file size (ulimit -f)");
}

} // namespace

uint32_t largest_bulk_area() {
    require_file_size(segment_bytes(kLeastBulkBytes));
    const size_t limit = largest_file();
    uint32_t bulk = kBulkBytes;
    while (bulk > kLeastBulkBytes && segment_bytes(bulk) > limit) bulk /= 2;
    return bulk;
}

UniqueFd create_sealed(const char* name, size_t size) {
    require_file_size(size);
    UniqueFd memory(checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "creating shared memory"));
    checked(ftruncate(memory.get(), static_cast<off_t>(size)), "sizing shared memory");
    checked(fcntl(memory.get(), F_ADD_SEALS, kSeals), "sealing shared memory");
    return memory;
}

// A shrunken file raises SIGBUS, and so does a hole in huge pages when their pool is empty. The seals come
// first, since only memory has any, and fstat on another file could wait for a FUSE server.
std::optional<size_t> sealed_size(const UniqueFd& memory) noexcept {
    const int seals = fcntl(memory.get(), F_GET_SEALS);
    struct stat file {};
    struct statfs system {};
    if (seals < 0 || (seals & kSeals) != kSeals || fstat(memory.get(), &file) != 0 ||
        !holds_few_pages(file) || fstatfs(memory.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) {
        return std::nullopt;
    }
    return file.st_size;
}

Mapping map_sealed(const UniqueFd& memory, size_t size) {
    if (sealed_size(memory) != size) {
        fail(EPROTO, "the peer's shared memory is not a sealed memfd of ", size, " bytes");
    }
    Mapping mapping(size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get());
    madvise(mapping.data(), size, MADV_NOHUGEPAGE); // a peer must cost only the pages that it uses
    return mapping;
}

} // namespace ibx::shm
