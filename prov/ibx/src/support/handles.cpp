#include "support/handles.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/failure.h"
#include "support/threads/cancellation.h"
#include "support/threads/fork.h"

namespace ibx {

UniqueFd::UniqueFd(int fd) noexcept : fd_(fd) {
    if (fd_ >= 0) close_in_children(fd_, true);
}

UniqueFd::~UniqueFd() {
    if (fd_ < 0) return;
    const Uncancellable uncancellable;
    close_in_children(fd_, false);
    close(fd_);
}

Mapping::Mapping(size_t size, int protection, int flags, int fd, long offset) : size_(size) {
    void* start = mmap(nullptr, size, protection, flags, fd, offset);
    if (start == MAP_FAILED) fail_from_errno("mapping memory");
    data_ = static_cast<std::byte*>(start);
    madvise(data_, size_, MADV_DONTFORK);
}

Mapping::~Mapping() {
    if (data_) munmap(data_, size_);
}

void free_array(void* block, size_t size) noexcept {
    constexpr size_t kLargestPage = 64 << 10;
    void* pages = block;
    if (std::align(kLargestPage, 4 * kLargestPage, pages, size))
        madvise(pages, size / kLargestPage * kLargestPage, MADV_DONTNEED);
    operator delete[](block);
}

EventFd::EventFd() : fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "creating an eventfd")) {}

void EventFd::signal() const noexcept {
    const Uncancellable uncancellable;
    eventfd_write(fd(), 1);
}

void EventFd::clear() const noexcept {
    eventfd_t count;
    eventfd_read(fd(), &count);
}

FdSet::FdSet() : fd_(checked(epoll_create1(EPOLL_CLOEXEC), "creating an epoll set")) {}

void FdSet::add(int fd, void* note) const {
    epoll_event interest{.events = EPOLLIN, .data = {.ptr = note}};
    checked(epoll_ctl(fd_.get(), EPOLL_CTL_ADD, fd, &interest), "adding to an epoll set");
}

void FdSet::mute(int fd, bool muted, void* note) const noexcept {
    epoll_event interest{.events = muted ? 0U : EPOLLIN, .data = {.ptr = note}};
    epoll_ctl(fd_.get(), EPOLL_CTL_MOD, fd, &interest);
}

void FdSet::remove(int fd) const noexcept { epoll_ctl(fd_.get(), EPOLL_CTL_DEL, fd, nullptr); }

} // namespace ibx
