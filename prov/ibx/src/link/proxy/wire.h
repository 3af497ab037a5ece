#pragma once

#include <algorithm>
#include <cstring>

#include "link/device.h"
#include "link/shm/socket.h"
#include "link/shm/wire_address.h"

// What passes between a client and ibx_proxyd, as docs/proxy.md specifies it. The layouts are fixed and
// little-endian, and name no memory: the daemon never posts a client's address or key.
namespace ibx::proxy {

constexpr uint16_t kVersion = 3;

// The most requests of one connection that the daemon holds. Completions give the room back.
constexpr unsigned kWindow = 32;

// A few bytes with their length.
template <size_t capacity>
struct Field {
    Field() = default;
    explicit Field(Bytes bytes) : size(std::min(bytes.size(), capacity)) {
        std::copy_n(bytes.begin(), size, data);
    }
    explicit Field(std::string_view text) : Field(std::as_bytes(std::span(text))) {}

    bool sound() const { return size <= capacity; }
    Bytes bytes() const { return {data, std::min<size_t>(size, capacity)}; }
    std::string text() const { return {reinterpret_cast<const char*>(data), bytes().size()}; }

    uint16_t size = 0;
    std::byte data[capacity]{};
};
using Greeting = Field<kMaxGreeting>;
using DeviceName = Field<62>;
using TransportName = Field<14>;
using InterfaceName = Field<22>;
using Reason = Field<230>;

// The client's first packet on each socket. On one that listens, `reject` and `unlisten` may follow.
struct Order {
    enum class Kind : uint8_t { ports = 1, listen, connect, accept, reject, unlisten };
    static constexpr std::array<char, 4> kMagic{'i', 'b', 'x', 'p'};

    std::array<char, 4> magic = kMagic;
    uint16_t version = kVersion;
    Kind kind;
    uint8_t port_number = 0;
    uint64_t call = 0; // the one to answer, or for `unlisten` the last that the client has read
    DeviceName device;
    shm::WireAddress local{};
    shm::WireAddress remote{};
    Greeting greeting;
    uint32_t reserved = 0;

    // Throws Failure unless the packet is a whole and sound order.
    static Order parse(Bytes packet);
};

// The daemon's answer to the first order on a socket. If `connect` or `accept` is granted, the shm link's
// handshake follows.
struct Reply {
    uint16_t error;      // an FI_E… code, or 0
    uint16_t port_count; // this many PortRecords follow, a packet each
    shm::WireAddress address{};
    Reason reason;
};

struct PortRecord {
    static constexpr size_t kMostAddresses = 8;

    uint64_t bits_per_second;
    uint32_t mtu;
    uint8_t number;
    uint8_t up;
    uint8_t prefix_length;
    uint8_t address_count;
    DeviceName device;
    TransportName transport;
    InterfaceName interface;
    shm::WireAddress addresses[kMostAddresses];

    static PortRecord of(const Port& port);
    Port port() const;
};

// A peer's request, sent to the socket that listens. The daemon holds it until an order answers it.
struct Call {
    uint64_t id; // counted on from a random number
    shm::WireAddress local;
    shm::WireAddress remote;
    Greeting greeting;
    uint32_t reserved = 0;
};

// Opens each entry of the rings.
struct Record {
    enum class Type : uint8_t {
        frame = 1,  // both ways: a frame follows
        flush,      // to the daemon: say when all before this has reached the peer
        flushed,    // to the client, as are the rest
        completion, // nothing but `completed`
        up,         // an Up follows
        down,       // a Down follows
    };

    Type type;
    uint8_t reserved = 0;
    uint16_t completed = 0; // to the client: how many more of its requests have left the daemon
    uint32_t length = 0;    // of what follows

    // Throws Failure unless `entry` is a request that a client may make, with a frame of at most `max_frame`.
    static Record parse_request(Bytes entry, size_t max_frame);
};

struct Up {
    uint32_t max_frame;
    uint32_t stream_frame;
    shm::WireAddress local;
    Greeting greeting;
};

struct Down {
    uint16_t error;
    Greeting greeting; // of the peer's reject
    Reason reason;
};

static_assert(sizeof(Order) == 176 && sizeof(Reply) == 256 && sizeof(PortRecord) == 280 &&
              sizeof(Call) == 104);
static_assert(sizeof(Record) == 8 && sizeof(Up) == 80 && sizeof(Down) == 286);

Bytes bytes_of(const auto& value) { return std::as_bytes(std::span(&value, 1)); }
std::span<std::byte> writable_bytes_of(auto& value) { return std::as_writable_bytes(std::span(&value, 1)); }

[[noreturn]] void malformed(const char* what);

// Copies a value out of exactly its bytes. Throws Failure.
template <typename Value>
Value read_exactly(Bytes bytes) {
    if (bytes.size() != sizeof(Value)) malformed("a record has the wrong length");
    Value value;
    std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
    return value;
}

// The same from the start of `bytes`, which may be longer.
template <typename Value>
Value read_prefix(Bytes bytes) {
    return read_exactly<Value>(bytes.first(std::min(bytes.size(), sizeof(Value))));
}

} // namespace ibx::proxy
