#pragma once

#include <vector>

#include "link/link.h"
#include "link/shm/cma_copier.h"
#include "link/shm/doorbell.h"
#include "link/shm/socket.h"

// The packets that set a connection up, as docs/links-shm.md orders them. Both functions throw Failure.
namespace ibx::shm {

struct Handshake {
    enum class Kind : uint8_t {
        connect = 1,
        accept,
        reject,
        invite,   // from the connector: send the memory now
        withdraw, // from the connector: do not, but say when you are running
        ready,    // the acceptor's answer to that
        memory,   // from the acceptor, with its doorbell and the segment
        doorbell, // the connector's answer to that, with its own
    };

    Kind kind;
    Address source; // these two only in a connect
    Address destination;
    std::vector<std::byte> greeting;

    // The rest only with descriptors.
    uint8_t group; // these two name the bit to set in the sender's doorbell
    uint16_t member;
    uint16_t window;     // the most slots that the sender lets be in use at a time
    uint32_t bulk_bytes; // of each lane of the segment
    Canary canary;
};

struct ReceivedHandshake : Handshake {
    Doorbell doorbell;
    Mapping segment;
};

// `fds` are the doorbell and the segment, as far as the kind has them. False if the peer has gone.
bool send_handshake(const Socket& socket, const Handshake& handshake, std::span<const int> fds = {});

// Nothing if it has yet to come. FI_ECONNREFUSED if the peer closed instead, EPROTO if it is malformed.
std::optional<ReceivedHandshake> receive_handshake(const Socket& socket);

} // namespace ibx::shm
