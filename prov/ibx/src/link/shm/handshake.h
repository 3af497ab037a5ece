#pragma once

#include <vector>

#include "link/link.h"
#include "link/shm/direct_copier.h"
#include "link/shm/doorbell.h"
#include "link/shm/socket.h"

// The one packet that each side sends first. Both functions throw Failure.
namespace ibx::shm {

struct Handshake {
    enum class Kind : uint8_t { connect = 1, accept, reject };

    Kind kind;
    uint8_t group;   // the bit to set in the sender's doorbell
    uint16_t window; // the most frames that the sender takes at a time
    Canary canary;
    Address source; // these two only in a connect
    Address destination;
    std::vector<std::byte> greeting;
};

struct ReceivedHandshake : Handshake {
    Doorbell doorbell; // of a connect or an accept
    Mapping segment;   // of a connect
};

// `fds` are the doorbell and the segment, as far as the kind has them. False if the peer has gone.
bool send_handshake(const Socket& socket, const Handshake& handshake, std::span<const int> fds);

// Nothing if it has yet to come. FI_ECONNREFUSED if the peer closed instead, EPROTO if it is malformed.
std::optional<ReceivedHandshake> receive_handshake(const Socket& socket);

} // namespace ibx::shm
