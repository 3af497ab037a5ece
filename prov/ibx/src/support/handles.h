#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

// Owners of descriptors, mappings and C library objects, and thin wrappers of eventfd and epoll.
namespace ibx {

template <auto release>
struct Releaser {
    void operator()(auto* object) const { release(object); }
};

// Owns an object of a C library, as in Handle<ibv_pd, ibv_dealloc_pd>.
template <typename T, auto release>
using Handle = std::unique_ptr<T, Releaser<release>>;

// Owns a file descriptor. A forked child closes its copy at once.
class UniqueFd {
public:
    UniqueFd() = default;
    explicit UniqueFd(int fd) noexcept;
    UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
    UniqueFd& operator=(UniqueFd other) noexcept {
        std::swap(fd_, other.fd_);
        return *this;
    }
    ~UniqueFd();

    int get() const { return fd_; }
    explicit operator bool() const { return fd_ >= 0; }

private:
    int fd_ = -1;
};

// Owns a range of mapped memory. A forked child does not inherit it.
class Mapping {
public:
    Mapping() = default;
    // Arguments as for mmap. Throws Failure.
    Mapping(size_t size, int protection, int flags, int fd = -1, long offset = 0);
    Mapping(Mapping&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
    Mapping& operator=(Mapping other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Mapping();

    std::byte* data() const { return data_; }
    size_t size() const { return size_; }

private:
    std::byte* data_ = nullptr;
    size_t size_ = 0;
};

// Frees what new[] gave, and first returns a large block's pages to the kernel. Even malloc_trim leaves those
// at the end of another thread's arena resident, and the service thread grows tables too.
void free_array(void* block, size_t size) noexcept;

// An eventfd: readable from signal() until clear().
class EventFd {
public:
    EventFd();
    void signal() const noexcept;
    void clear() const noexcept;
    int fd() const { return fd_.get(); }

private:
    UniqueFd fd_;
};

// An eventfd that costs a system call only while a thread may be asleep on it.
class WakeEvent {
public:
    void arm() noexcept {
        if (!std::exchange(armed_, true)) event_.clear();
    }
    void signal() noexcept {
        if (std::exchange(armed_, false)) event_.signal();
    }
    int fd() const { return event_.fd(); }

private:
    EventFd event_;
    bool armed_ = false;
};

// An epoll set: readable while any descriptor in it is.
class FdSet {
public:
    FdSet();
    void add(int fd, void* note = nullptr) const;
    void remove(int fd) const noexcept;
    // A muted descriptor keeps its place, so that unmuting it cannot fail.
    void mute(int fd, bool muted, void* note = nullptr) const noexcept;
    // Calls `visit` with the note of each descriptor that is ready, up to 256 of them. It never blocks.
    void for_each_ready(auto visit) const {
        epoll_event events[256];
        const int count = epoll_wait(fd(), events, std::size(events), 0);
        for (int i = 0; i < count; ++i) visit(events[i].data.ptr);
    }
    int fd() const { return fd_.get(); }

private:
    UniqueFd fd_;
};

} // namespace ibx
