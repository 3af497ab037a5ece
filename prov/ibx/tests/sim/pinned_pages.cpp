#include "sim/pinned_pages.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace ibx::sim {
namespace {

// The most that the kernel lets an unprivileged user put in one pipe, by default.
constexpr size_t kPipeBytes = 1 << 20;

void require(bool succeeded, const char* what) {
    if (succeeded) return;
    std::fprintf(stderr, "simulated adapter: cannot pin pages (%s: %m); see /proc/sys/fs/pipe-*\n", what);
    std::abort();
}

struct Pipe {
    explicit Pipe(size_t capacity) {
        require(pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0, "pipe");
        require(fcntl(ends[1], F_SETPIPE_SZ, capacity) >= 0, "F_SETPIPE_SZ");
    }
    int ends[2] = {-1, -1};
};

// tee() hands out further references to the same pages, so the pipe that holds them is never drained.
void peek(int pipe, size_t offset, std::byte* destination, size_t size) {
    static const Pipe scratch(kPipeBytes);
    static const int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    const auto whole = [](ssize_t done, size_t wanted) { return done == static_cast<ssize_t>(wanted); };
    require(whole(tee(pipe, scratch.ends[1], offset + size, 0), offset + size), "tee");
    require(whole(splice(scratch.ends[0], nullptr, nowhere, nullptr, offset, 0), offset), "splice");
    require(whole(::read(scratch.ends[0], destination, size), size), "read");
}

} // namespace

PinnedPages::PinnedPages(const std::byte* start, size_t size) : start_(start) {
    for (size_t offset = 0; offset < size; offset += kPipeBytes) {
        const iovec part{const_cast<std::byte*>(start + offset), std::min(kPipeBytes, size - offset)};
        const Pipe pipe(part.iov_len);
        require(vmsplice(pipe.ends[1], &part, 1, 0) == static_cast<ssize_t>(part.iov_len), "vmsplice");
        close(pipe.ends[1]);
        pipes_.push_back(pipe.ends[0]);
    }
}

PinnedPages::~PinnedPages() {
    for (const int pipe : pipes_) close(pipe);
}

void PinnedPages::read(const std::byte* address, std::byte* destination, size_t size) const {
    for (size_t done = 0; done < size;) {
        const size_t offset = address + done - start_;
        const size_t part = std::min(size - done, kPipeBytes - offset % kPipeBytes);
        peek(pipes_[offset / kPipeBytes], offset % kPipeBytes, destination + done, part);
        done += part;
    }
}

} // namespace ibx::sim
