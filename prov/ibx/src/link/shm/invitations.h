#pragma once

#include "link/shm/handshake.h"

// Paces the passing of descriptors while a link connects to many peers. An invitation asks one acceptor to
// send its segment and doorbell now.
namespace ibx::shm {

class ShmConnection;
struct Queued;

// The part of a connection that the handshake's queues need: its socket, and its place in one of them.
class ControlChannel : public Hook<Queued> {
public:
    // Sends a packet that has no fields. If that fails it hangs up, which the link's service() then finds.
    void send_control(Handshake::Kind kind) noexcept try {
        send_handshake(socket_, {.kind = kind});
    } catch (const std::exception&) {
        socket_.hang_up();
    }

protected:
    Socket socket_;
};

// A descriptor that has been sent and not yet received counts against its sender's `ulimit -n`, summed over
// all of that user's processes, and cannot be taken back. So descriptors go only to a process that has just
// asked for them, and it asks few peers at a time, each of which has shown that it is running.
class Invitations {
public:
    explicit Invitations(const std::vector<ShmConnection*>& table) : table_(table) {}

    // For a peer that has only just been dialled. With nothing else going on, that saves a round trip.
    void invite_if_idle(ControlChannel& connection) noexcept;

    // Its peer has accepted, or has answered a withdrawal.
    void note_accept(ControlChannel& connection) noexcept;
    void invite_in_turn(ControlChannel& connection) noexcept;

    // Its memory has come, or it has ended.
    void finish(ControlChannel& connection) noexcept;

    // Withdraws all invitations if none has been answered in time while others wait. Says when it next must
    // run.
    TimePoint expire(TimePoint now) noexcept;

private:
    using Queue = List<ControlChannel, Queued>;

    static constexpr Duration kFirstTimeout = std::chrono::milliseconds(250);
    static constexpr Duration kBurstGap =
        std::chrono::seconds(10); // this long with no invitation ends a burst

    size_t most_at_once() const noexcept;
    void invite_waiting() noexcept;

    const std::vector<ShmConnection*>& table_; // the link's
    Queue invited_;
    Queue waiting_;
    size_t burst_ = 0; // connects accepted in this burst
    TimePoint last_invitation_{};
    Duration timeout_ = kFirstTimeout;
};

} // namespace ibx::shm
