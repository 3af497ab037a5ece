#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

// What the datagram link puts on the wire. docs/datagrams.md describes it.
namespace ibx::datagram {

static_assert(std::endian::native == std::endian::little, "headers are copied as they lie in memory");

constexpr uint32_t kMostInFlight = 64; // packets, so that one word has a bit for each
constexpr size_t kSmallestMtu = 256;
constexpr size_t kMtuUnit = 128; // a handshake gives the MTU in these, in place of a window

// An association's place in its link's table.
enum class Slot : uint32_t {};

enum class PacketType : uint8_t {
    // These have sequence numbers. A frame is any number of parts, and then one packet that says what it is.
    part = 1,
    data,
    notice,
    hello, // empty; the caller's first
    // These are never sent again.
    report,
    probe, // asks for a report
    goodbye,
};

constexpr bool is_sequenced(PacketType type) { return type >= PacketType::part && type <= PacketType::hello; }

struct Header {
    uint64_t key; // the association's secret
    Slot slot;    // the receiver's
    uint32_t sequence;
    uint32_t ack;    // the next sequence number that the sender expects
    uint32_t frames; // as verbs::FrameHeader::ack
    uint32_t stamp;  // grows with each transmission, also of one packet
    PacketType type;
    uint8_t wants_report;
    uint8_t window; // how many packets may be sent from `ack` on
    uint8_t reserved;
};
static_assert(sizeof(Header) == 32);

// The payload of a report.
struct Report {
    uint64_t held; // a bit for each packet from `ack` on that has arrived
    uint32_t echo; // the latest stamp that has arrived
    uint32_t reserved;
};

constexpr bool is_well_formed(const Header& header, size_t payload_size) {
    if (header.window > kMostInFlight) return false;
    if (header.type == PacketType::report) return payload_size == sizeof(Report);
    return is_sequenced(header.type) ||
           ((header.type == PacketType::probe || header.type == PacketType::goodbye) && payload_size == 0);
}

// The caller has checked that the bytes are enough.
template <typename Part>
Part load(const std::byte* from) {
    Part part;
    std::memcpy(&part, from, sizeof part);
    return part;
}

// Compares numbers that wrap.
constexpr bool is_after(uint32_t one, uint32_t other) { return int32_t(one - other) > 0; }

} // namespace ibx::datagram
