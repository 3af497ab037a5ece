#pragma once

#include "link/verbs/transfer_queue.h"

// What link/rails/ needs of the connection beneath a lane. That is an RC queue pair, or a connection that
// link/datagram/ keeps in software.
namespace ibx::verbs {

constexpr char kPeerGone[] = "the peer closed the connection or died";
constexpr char kNoAnswer[] = "no RDMA adapter answered at the peer's address";
constexpr int kNoQueuePair = EBUSY; // the code of a fault: the adapter has refused to create one

// A connection whose data frames are numbered by counting, modulo 2^32. Several lanes may serve one.
class Stream : public Connection {
public:
    uint32_t received = 0;
    uint32_t acked = 0; // the peer's `received`, as a frame's header last gave it; unchecked

protected:
    ~Stream() = default;
};

class LaneConnection : public Stream {
public:
    // From here on, data frames are counted in `stream`, and their events name it.
    void serve(Stream& stream) { stream_ = &stream; }
    Stream& stream() const { return *stream_; }

    // False if there is no room, as with a frame.
    virtual bool send_notice(Bytes notice) noexcept = 0;
    virtual void withhold_credits(bool withhold) noexcept = 0;
    virtual unsigned peer_window() const = 0; // the most frames that can be on their way

    virtual const Handshake& peer_handshake() const = 0;
    // Frees the handshakes and the addresses, once the connection is established and its owner has read them.
    virtual void forget_setup() = 0;
    virtual bool awaits_turn_or_route() const = 0;

    // Asks the peer for an answer that covers all that has been sent.
    virtual void probe() noexcept = 0;
    // Grows whenever the peer answers. Nothing if it has answered all.
    virtual std::optional<uint64_t> awaited_after() const = 0;

    // The first fault is the one reported. `down` follows from a later poll.
    virtual void break_off(int code, const char* reason) noexcept = 0;
    virtual bool has_failed() const = 0;
    virtual Arrivals arrivals() const noexcept = 0; // after `down`

protected:
    ~LaneConnection() = default;

    Stream* stream_ = this;
};

using LaneHandle = std::unique_ptr<LaneConnection, ConnectionCloser>;

} // namespace ibx::verbs
