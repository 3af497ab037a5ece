#pragma once

#include <endian.h>

#include <array>
#include <cstring>

#include "link/link.h"

// All that the verbs link puts on the wire, little-endian. docs/links-verbs.md describes it.
namespace ibx::verbs {

constexpr uint8_t kWireVersion = 0xb3;
constexpr size_t kFrameHeaderSize = 8;
constexpr size_t kBufferSize = 8256; // 8 KiB of payload, and a cache line for all headers
constexpr size_t kMaxFrame = kBufferSize - kFrameHeaderSize;

enum class FrameType : uint16_t { data = 1, noop = 2, hello = 3, notice = 4 };

struct FrameHeader {
    FrameType type;
    uint16_t credits;
    uint32_t ack; // Stream::received

    static FrameHeader load(const std::byte* from) {
        uint32_t words[2];
        std::memcpy(words, from, sizeof words);
        return {FrameType(le32toh(words[0]) & 0xffff), uint16_t(le32toh(words[0]) >> 16), le32toh(words[1])};
    }

    void store(std::byte* to) const {
        const uint64_t word = htole64(uint32_t(type) | uint32_t(credits) << 16 | uint64_t{ack} << 32);
        std::memcpy(to, &word, sizeof word);
    }
};

// One byte that the peer may read, to learn that all it posted before has arrived.
struct Scratch {
    static constexpr size_t kWireSize = 12;

    uint64_t address = 0;
    uint32_t key = 0;

    static Scratch load(const std::byte* from);
    void store(std::byte* to) const;
};

// What a handshake carries for link/rails/.
struct Preamble {
    static constexpr size_t kMaxTrailer = 127;

    uint16_t join_port = 0;   // where the sender takes further queue pairs
    bool native_keys = false; // its keys are valid as they are on this queue pair
    bool insists = false;     // in a connect only: it has tried datagrams, and must have a queue pair
    Bytes trailer;            // in an accept only
};

// The private data of a connect, an accept or a reject. Only an accept has room for the scratch byte.
class Handshake {
public:
    // These two stand for the window in a reject. The second asks for datagrams in place of a queue pair, or
    // the reverse.
    static constexpr unsigned kAskAgain = 1;
    static constexpr unsigned kAskOtherService = 2;
    static constexpr size_t kHeaderSize = 6;
    static constexpr size_t kMaxSize =
        kHeaderSize + kMaxGreeting + Scratch::kWireSize + 1 + Preamble::kMaxTrailer;
    static_assert(kMaxSize <= 196, "InfiniBand's limit for an accept");

    Handshake() = default;
    Handshake(unsigned window, Bytes greeting, const Preamble& preamble = {},
              const Scratch* scratch = nullptr);
    // Keeps what came from the peer, unchecked.
    explicit Handshake(Bytes private_data);

    bool absent() const { return bytes_[0] == std::byte{0}; }
    bool well_formed() const;
    bool has_usable_limits() const;

    bool puts_off() const { return well_formed() && (window() == kAskAgain || redirects()); } // of a reject
    bool redirects() const { return well_formed() && window() == kAskOtherService; }

    unsigned window() const;
    Preamble preamble() const;
    Bytes greeting() const; // empty unless it is well formed
    std::optional<Scratch> scratch() const;

    const std::byte* data() const { return bytes_.data(); }
    uint8_t size() const { return size_; }

private:
    size_t greeting_size() const { return size_t(bytes_[1]); }

    std::array<std::byte, kMaxSize> bytes_{};
    uint8_t size_ = 0;
};

} // namespace ibx::verbs
