// What the benchmarks ask of a messaging library. Each program links one implementation.
#pragma once

#include <sched.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

namespace ibx::bench {

using Bytes = std::span<std::byte>;
using Fragments = std::span<const iovec>;
enum class Tag : uint64_t {};

inline constexpr size_t kMaxFragments = 4;

enum class Feature { Messages, Matching, ManyPeers, Rma, Atomics };

enum class SendMode {
    Fastest,   // the cheapest call the library has for this size
    More,      // another send follows at once
    Last,      // ends a run of More
    Delivered, // completes once the peer has the message
};

// A `try_` call returns false when the library is busy: make progress, then call it again.
class Endpoint {
public:
    Endpoint() = default;
    Endpoint(const Endpoint&) = delete;
    Endpoint& operator=(const Endpoint&) = delete;
    virtual ~Endpoint() = default;

    virtual std::string address() = 0;
    // Adds a peer, and makes it the target of later operations.
    virtual void connect(const std::string& address) = 0;
    // Opens the transport's memory to remote access. The peer passes the result to attach().
    virtual std::string expose() = 0;
    virtual void attach(const std::string& window) = 0;

    virtual bool try_send(Bytes message, Tag tag, SendMode mode) = 0;
    // The same with a completion, even where the library could do without. Only libfabric tells the two
    // apart.
    virtual bool try_reported_send(Bytes message, Tag tag) {
        return try_send(message, tag, SendMode::Fastest);
    }
    virtual bool try_receive(Bytes buffer, Tag tag) = 0;
    virtual bool try_gather(Fragments message, Tag tag) = 0;
    virtual bool try_scatter(Fragments buffer, Tag tag) = 0;

    // Offsets count from the start of the peer's memory.
    virtual bool try_write(Bytes source, size_t offset) = 0;
    // The same, but it is enough that the target's adapter has it. Only libfabric tells the two apart.
    virtual bool try_transmit_write(Bytes source, size_t offset) { return try_write(source, offset); }
    virtual bool try_read(Bytes sink, size_t offset) = 0;
    virtual bool try_fetch_add(const uint64_t& addend, uint64_t& previous, size_t offset) = 0;
    // After this, no pending transmits means that every earlier write has reached the target.
    virtual void flush() {}

    // Polls once.
    virtual void progress() = 0;

    size_t pending_transmits() const { return pending_transmits_; }
    size_t pending_receives() const { return pending_receives_; }

    template <class Condition>
    void progress_until(Condition done) {
        for (unsigned polls = 1; !done(); ++polls) {
            progress();
            if (polls % kPollsPerYield == 0) sched_yield();
        }
    }

    void send(Bytes message, Tag tag) {
        progress_until([&] { return try_send(message, tag, SendMode::Fastest); });
    }

    void receive(Bytes buffer, Tag tag) {
        progress_until([&] { return try_receive(buffer, tag); });
    }

    // Waits for all transmits, and for all but `receives_left` receives.
    void wait(size_t receives_left = 0) {
        progress_until([&] { return pending_receives_ <= receives_left && pending_transmits_ == 0; });
    }

protected:
    size_t pending_transmits_ = 0;
    size_t pending_receives_ = 0;

private:
    // Rare enough to be invisible on a core of one's own, yet lets two processes share one.
    static constexpr unsigned kPollsPerYield = 16384;
};

class Transport {
public:
    Transport() = default;
    Transport(const Transport&) = delete;
    Transport& operator=(const Transport&) = delete;
    virtual ~Transport() = default;

    virtual bool supports(Feature feature) const = 0;
    virtual std::unique_ptr<Endpoint> open_endpoint() = 0;
};

enum class Memory { Host, Cuda };

struct TransportOptions {
    std::string provider = "ibx";
    std::string device;       // empty: the library's first choice
    bool thread_safe = false; // FI_THREAD_SAFE, in place of FI_THREAD_DOMAIN
    Memory memory = Memory::Host;
};

std::string library_version();

// Every buffer later given to the transport's endpoints lies within `memory`. If that is a GPU's, signals
// still come from the host's.
std::unique_ptr<Transport> open_transport(const TransportOptions& options, Bytes memory);

template <class Plain>
std::string pack(const Plain& value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Plain>
Plain unpack(const std::string& bytes) {
    Plain value{};
    bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
}

} // namespace ibx::bench
