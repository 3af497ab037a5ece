#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <optional>
#include <string>

#include "transport/transport.h"

namespace ibx::bench {

// The other process of a pair, and a channel to it that owes nothing to the transport under test.
class Partner {
public:
    // Forks, and returns in both processes, each pinned to its CPU. Neither outlives the other's failure.
    explicit Partner(std::optional<std::array<unsigned, 2>> cpus);
    Partner(const Partner&) = delete;
    Partner& operator=(const Partner&) = delete;
    ~Partner();

    // True in the process that keeps time and reports.
    bool leading() const { return follower_ != 0; }

    void send(const std::string& message) const;
    // Sleeps until a message comes.
    std::string receive() const;
    std::string exchange(const std::string& message) const;
    // The same, but keeps the endpoint going, since the partner may need it to get this far.
    std::string exchange(const std::string& message, Endpoint& endpoint) const;
    void barrier(Endpoint& endpoint) const { exchange("barrier", endpoint); }

    // No library at all: bounces a counter through one shared cache line, or one for each direction.
    void bounce(size_t lines, size_t round_trips);

    // Leader only: waits for the follower to end.
    bool follower_succeeded() const;

private:
    // Far enough apart that the adjacent-line prefetcher does not couple two of them.
    struct alignas(128) SharedLine {
        std::atomic<uint64_t> value;
    };
    static constexpr size_t kSharedBytes = 2 * sizeof(SharedLine);

    bool has_message() const;

    pid_t follower_ = 0;
    int socket_ = -1;
    SharedLine* lines_ = nullptr;
    uint64_t bounces_ = 0;
};

} // namespace ibx::bench
