#pragma once

#include <map>

#include "link/verbs/adapter.h"

// A link's address handles (AHs). All peers on one host share one.
namespace ibx::datagram {

struct Path : Hook<> {
    using Key = std::tuple<std::array<uint8_t, sizeof(ibv_gid)>, uint16_t, uint8_t, uint8_t, uint8_t>;

    Handle<ibv_ah, ibv_destroy_ah> handle;
    Key key;
    size_t users = 0;
    uint64_t last_wr = 0; // that may name it, once it has no user
};

class Paths {
public:
    explicit Paths(ibv_pd* pd) : pd_(pd) {}
    Paths(const Paths&) = delete;
    ~Paths();

    Path& acquire(ibv_ah_attr attributes); // throws Failure
    // The adapter reads an AH when it comes to a WR, so one is destroyed only after `last_wr` has completed.
    void release(Path& path, uint64_t last_wr) noexcept;
    void destroy_unused(uint64_t completed_wr) noexcept;
    // Later peers get a new one. On RoCE an AH holds the next hop's MAC address, which may have changed.
    void distrust(const Path& path) noexcept;

private:
    ibv_pd* pd_;
    std::map<Path::Key, Path*> shared_;
    List<Path> used_;   // both own theirs
    List<Path> unused_; // by last_wr
};

} // namespace ibx::datagram
