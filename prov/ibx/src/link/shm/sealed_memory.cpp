#include "link/shm/sealed_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "support/failure.h"

namespace ibx::shm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A shrunken file raises SIGBUS, and so does a hole in huge pages when their pool is empty.
bool safe_to_touch(int fd, size_t size) {
    const int seals = fcntl(fd, F_GET_SEALS);
    struct stat file {};
    struct statfs system {};
    return seals >= 0 && (seals & kSeals) == kSeals && fstat(fd, &file) == 0 &&
           static_cast<size_t>(file.st_size) == size && fstatfs(fd, &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
}

} // namespace

UniqueFd create_sealed(const char* name, size_t size) {
    UniqueFd memory(checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "creating shared memory"));
    checked(ftruncate(memory.get(), static_cast<off_t>(size)), "sizing shared memory");
    checked(fcntl(memory.get(), F_ADD_SEALS, kSeals), "sealing shared memory");
    return memory;
}

Mapping map_sealed(const UniqueFd& memory, size_t size) {
    if (!safe_to_touch(memory.get(), size)) {
        fail(EPROTO, "the peer's shared memory is not a sealed memfd of ", size, " bytes");
    }
    Mapping mapping(size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get());
    madvise(mapping.data(), size, MADV_NOHUGEPAGE); // a peer must cost only the pages that it uses
    return mapping;
}

} // namespace ibx::shm
