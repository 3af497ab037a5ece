#pragma once

#include <optional>
#include <vector>

#include "link/verbs/transfer_queue.h"
#include "support/siphash.h"

// What the two ends of a channel say to each other, in handshakes and in notices. docs/rails.md describes it.
namespace ibx::rails {

enum class Transport : uint8_t { infiniband, roce, iwarp };

struct PortInfo {
    Address address; // with port 0
    uint16_t gigabits;
    Transport transport;

    bool operator==(const PortInfo&) const = default;
};

// A host's ports, its endpoint's own first, and the one that this list came through.
struct PortList {
    static size_t most(sa_family_t family) { return family == AF_INET ? kMostRails : 5; } // fit in an accept

    void encode(std::vector<std::byte>& to) const;
    static std::optional<PortList> decode(Bytes bytes, sa_family_t family);

    std::vector<PortInfo> ports;
    size_t in_use = 0;
};

// Names a channel and proves the right to join it. The accepting side makes it, and sends it only once.
struct Ticket {
    uint64_t id;
    SipKey secret;
};

// Each lane of a channel has a number of its own. The first is 0, the side that dialled it counts on in even
// numbers, and the other in odd ones.
enum class LaneNumber : uint32_t {};

// The greeting of a request for a further lane. The answer's greeting is a proof alone.
struct Join {
    // The addresses are part of a proof, so whoever is dialled in the peer's place cannot pass it on.
    uint64_t prove(const Ticket& ticket, const Address& caller, const Address& called, bool as_answer) const;
    // Whether the request comes from the holder of that ticket. One link may hold both ends of a channel.
    // They share the ticket, and only their lanes' parity differs.
    bool proves(const Ticket& ticket, uint32_t peer_next_lane, const Request& request) const {
        return id == ticket.id && uint32_t(lane) % 2 == peer_next_lane % 2 &&
               proof == prove(ticket, request.remote_address(), request.local_address(), false);
    }

    uint8_t version = verbs::kWireVersion;
    uint8_t reserved = 0;
    uint16_t call_port = 0; // from which the channel's first request came, while its answer may be unread
    LaneNumber lane;
    uint64_t id;
    uint64_t proof = 0;
};

// The greeting of a reject that means "no such channel". One with no greeting means "not now".
constexpr std::byte kUnknownChannel[] = {std::byte{verbs::kWireVersion}};

enum class NoticeType : uint8_t {
    ports = 1,
    sync,
    synced,
    fence,
    forget,
    ask_key,
    key,
    spare,
    suspect,
    ask_access,
    access,
    ask_retire,
    retire,
    retired
};

// Each notice but `ports` is one of the structures below, and all but `ask_access` have this size.
using Notice = std::array<std::byte, 16>;

// Asks how many data frames have arrived, or answers that. As `spare`: "this side has no use for this lane".
// The three notices that retire a lane have this form too.
struct Sync {
    NoticeType type;
    uint8_t reserved[11]{};
    uint32_t frames = 0;
};

// "That lane has stopped here, and this is all that it brought." As `forget`: "and I have your figures". As
// `suspect`: "stop that lane, unless it has a write of yours".
struct Fence {
    NoticeType type;
    uint8_t heard = 0; // the sender has the receiver's fence
    uint8_t cut = 0;   // the sender found the lane's route silent
    verbs::Arrivals::Kind arrivals{};
    LaneNumber lane;
    uint32_t frames = 0; // on all lanes
    uint32_t packets = 0;
};

enum class KeyStatus : uint8_t { ok, unknown, no_room, asked };

// Asks for the key that stands for `key` on the lane that carries this, or answers that.
struct KeyNotice {
    NoticeType type;
    KeyStatus status = KeyStatus::ok;
    uint16_t reserved = 0;
    uint32_t key;
    uint32_t serial;
    uint32_t key_on_lane = 0;
};

// "Would your adapter let me read, or write, these ranges?" The keys are the first port's.
struct AccessQuestion {
    NoticeType type = NoticeType::ask_access;
    uint8_t writes;
    uint8_t count;
    uint8_t reserved = 0;
    uint32_t number;
    Fragment ranges[kMaxFragments]{};
};

struct AccessAnswer {
    NoticeType type = NoticeType::access;
    uint8_t allowed;
    uint8_t reserved[10]{};
    uint32_t number; // the question's
};

template <typename Part>
Bytes bytes_of(const Part& part) {
    static_assert(std::has_unique_object_representations_v<Part>);
    return std::as_bytes(std::span(&part, 1));
}

// Nothing unless the bytes are exactly as long.
template <typename Part>
std::optional<Part> read_as(Bytes bytes) {
    std::array<std::byte, sizeof(Part)> copy;
    if (bytes.size() != copy.size()) return std::nullopt;
    std::ranges::copy(bytes, copy.begin());
    return std::bit_cast<Part>(copy);
}

} // namespace ibx::rails
