#include "cuda/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "cuda/driver.h"

namespace ibx::cuda::model {

struct Storage::Header {
    std::atomic<uint32_t> holders; // in all processes; the last one gives the pages back
    std::atomic<bool> offered;
};

namespace {

// Its size is how much of the file has been used.
FilePlace& own_file() { return lasting<FilePlace>(); }

bool open_own_file() {
    if (own_file().inode != 0) return true;
    const int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
    struct stat status {};
    if (fd < 0 || fstat(fd, &status) != 0) return false;
    own_file() = {.pid = getpid(), .fd = fd, .inode = status.st_ino};
    return true;
}

size_t with_header(size_t size) {
    const size_t page = getpagesize();
    return page + (size + page - 1) / page * page;
}

std::byte* map_shared(int fd, uint64_t offset, size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd,
                       off_t(offset));
    return start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start);
}

} // namespace

bool FilePlace::is_own() const { return inode == own_file().inode; }

std::shared_ptr<Storage> Storage::on_host(size_t size) {
    std::byte* start = map_shared(-1, 0, size);
    if (!start) return nullptr;
    std::memset(start, kPoison, size);
    return std::shared_ptr<Storage>(new Storage(nullptr, start, {.size = size}));
}

std::shared_ptr<Storage> Storage::on_device(size_t size) {
    if (!open_own_file()) return nullptr;
    FilePlace& file = own_file();
    const FilePlace place{file.pid, file.fd, file.inode, file.size, size};
    if (ftruncate(file.fd, off_t(file.size + with_header(size))) != 0) return nullptr;
    std::byte* start = map_shared(file.fd, place.offset, with_header(size));
    if (!start) return nullptr;
    file.size += with_header(size);
    std::memset(start + getpagesize(), kPoison, size);
    return std::shared_ptr<Storage>(new Storage(new (start) Header{1, false}, start + getpagesize(), place));
}

std::shared_ptr<Storage> Storage::import(const FilePlace& place) {
    const std::string path = "/proc/" + std::to_string(place.pid) + "/fd/" + std::to_string(place.fd);
    struct stat status {};
    if (stat(path.c_str(), &status) != 0 || status.st_ino != place.inode) return nullptr;
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return nullptr;
    std::byte* start = map_shared(fd, place.offset, with_header(place.size));
    close(fd);
    if (!start) return nullptr;
    auto* header = reinterpret_cast<Header*>(start);
    for (uint32_t holders = header->holders; holders > 0 && header->offered;) {
        if (header->holders.compare_exchange_weak(holders, holders + 1))
            return std::shared_ptr<Storage>(new Storage(header, start + getpagesize(), place));
    }
    munmap(start, with_header(place.size));
    return nullptr;
}

Storage::~Storage() {
    if (!header_) {
        munmap(bytes_, place_.size);
        return;
    }
    if (!is_forked() && --header_->holders == 0) madvise(header_, with_header(place_.size), MADV_REMOVE);
    munmap(header_, with_header(place_.size));
}

void Storage::offer() { header_->offered = true; }
void Storage::withdraw() { header_->offered = false; }

} // namespace ibx::cuda::model
