#pragma once

#include "link/verbs/udcm/transport.h"
#include "support/timers.h"

// One end of one connection, from its request to its disconnect. It repeats what it has sent until that is
// answered, and answers each duplicate as it did the original.
namespace ibx::verbs::udcm {

class Exchange;
struct Reporting;
struct Lingering;

// The exchanges of one event channel that have an event to give.
struct Inbox {
    List<Exchange, Reporting> exchanges;
    size_t waiting = 0; // how many
    EventFd event;      // readable while there are any
};

class Exchange : public Hook<Reporting>, public Hook<Lingering> {
public:
    // A caller's. Its first event is ADDR_RESOLVED.
    Exchange(Transport& transport, Timers<Exchange>& timers, const Message& outline, const Way& way);
    // The callee's, for a request that has come. Its first event is CONNECT_REQUEST.
    Exchange(Transport& transport, Timers<Exchange>& timers, const Way& way, const Message& request);

    void report_to(Inbox& inbox, void* context) noexcept;
    CmEvent take_event() noexcept; // only while it stands in its inbox
    bool is_unread_request() const { return has_event(RDMA_CM_EVENT_CONNECT_REQUEST); }

    // These serve the calls of Id. Each is false once the peer has given up.
    void resolve_route() noexcept { raise(RDMA_CM_EVENT_ROUTE_RESOLVED); }
    void connect(const rdma_conn_param& parameters) noexcept;
    bool accept(const rdma_conn_param& parameters) noexcept;
    void reject(const Handshake& handshake, uint8_t reason) noexcept;
    bool establish() noexcept;
    void disconnect() noexcept;
    bool qp_attributes(ibv_qp_attr& attributes, int& mask) const noexcept;
    bool is_held_by_peer() const noexcept;
    // Its owner has let go, so it gives no more events.
    void release() noexcept;

    bool is_with(const Message& message) const; // whether that comes from its peer
    void on_message(const Message& message) noexcept;
    void on_timer() noexcept;
    void forget_address_handle() noexcept { way_.handle.reset(); }

    bool is_finished() const { return state_ == State::finished; } // so it is to be destroyed
    bool owes_first_disconnect() const { return state_ == State::disconnecting && tries_ == 0; }
    const Message& own() const { return own_; }

private:
    enum class State : uint8_t {
        resolving,  // the caller has sent nothing yet
        requesting, // repeats its request
        replied,    // the caller has the reply, and its owner has not called establish()
        requested,  // the callee's owner has not answered
        accepting,  // repeats its reply
        established,
        answered,      // the callee has rejected, or accepted for datagrams, and repeats that when asked
        disconnecting, // repeats its disconnect
        ended,         // the callee still knows a late copy of the request
        finished
    };

    bool has_event(rdma_cm_event_type type) const { return events_ >> type & 1; }
    void raise(rdma_cm_event_type type, int status = 0) noexcept;
    void drop_events() noexcept;
    void set_own(MessageType type, const rdma_conn_param& parameters) noexcept;
    void enter(State next) noexcept;
    void repeat() noexcept;
    void give_up(int error) noexcept;
    void send_own() noexcept { transport_.send(own_, way_); }
    void send_bare(MessageType type) noexcept;
    void on_request_again() noexcept;
    void on_reply(const Message& reply) noexcept;
    void on_reject(const Message& reject) noexcept;
    void on_disconnect() noexcept;

    Transport& transport_;
    Timers<Exchange>::Timer timer_;
    Way way_;
    Message own_; // the last request, reply or reject
    Offer peer_offer_;
    Handshake peer_handshake_;
    const uint16_t pkey_index_;
    State state_;
    bool released_ = false;
    uint8_t tries_ = 0;
    uint8_t waits_for_room_ = 0;
    uint32_t events_ = 0; // a bit for each type that is due
    int status_ = 0;      // of the one event that has any
    TimePoint held_until_{};
    Inbox* inbox_ = nullptr;
    void* context_ = nullptr;
};

} // namespace ibx::verbs::udcm
