#pragma once

#include <list>
#include <map>

#include "options.h"
#include "process.h"
#include "relay.h"
#include "support/countdown.h"
#include "support/rationed_log.h"

// One client process: its sockets, orders, listeners and relays, and the limits on them.
namespace ibx::proxyd {

struct Surroundings {
    const Options& options;
    const Settings& settings;
    Loop& loop;
    RationedLog& refusals;
};

// All that the daemon holds for one process. Another process can name none of it: a listener or a connection
// is reached only through its own socket, and a request only through its own process's.
class Client {
public:
    Client(const Surroundings& surroundings, const Process& process)
        : around_(surroundings), process_(process), adapters_(surroundings.loop, surroundings.settings) {}

    const Process& process() const { return process_; }
    bool holds_nothing() const;

    // Takes a socket on which an order is to come. Past a limit it throws Failure, and leaves the socket.
    void add(shm::Socket& socket);

    // Closes the sockets whose order is overdue, and sends calls that found no room. Says when it next must
    // run.
    TimePoint tidy(TimePoint now) noexcept;

private:
    using PortCounts = std::map<Adapters::PortName, size_t>;

    // A socket that is not yet a connection, or never will be one.
    struct Conversation {
        explicit Conversation(Duration patience) : silence(patience) {}

        std::list<Conversation>* stage = nullptr;
        std::list<Conversation>::iterator place;
        shm::Socket socket;
        Countdown silence;
        proxy::Order order{};               // once it has come
        PortCounts::iterator port;          // while it is among ordered_
        std::unique_ptr<Request> request;   // the peer's, which the order accepts
        std::unique_ptr<Listener> listener; // from `listen` until `unlisten`
        uint64_t first_call = 0;            // the ids of the listener's requests start here
        uint64_t next_to_send = 0;
        uint64_t next_call = 0;
        std::optional<Loop::Watch> socket_watch;
        std::optional<Loop::Watch> listener_watch;
    };
    using Conversations = std::list<Conversation>;

    void hear(Conversation& conversation) noexcept;
    void move_to(Conversations& stage, Conversation& conversation) noexcept;
    void end(Conversation& conversation) noexcept;
    bool take_order(Conversation& conversation);
    void list_ports(const Conversation& conversation) const;
    void invite_rings(Conversation& conversation);
    bool start_relay(Conversation& conversation);
    void check_room_for_one_more() const;
    void check_limits(const proxy::Order& order) const;

    // In client_listening.cpp.
    void listen(Conversation& conversation);
    void hold_requests(Conversation& listening) noexcept;
    void send_calls(Conversation& listening) noexcept;
    void take_follow_ups(Conversation& listening);
    void refuse_requests(const Conversation& listening, uint64_t from) noexcept;

    const Surroundings& around_;
    const Process process_;
    std::optional<Loop::DrivenLink> rings_; // its own, so that it shares no doorbell with another client
    Adapters adapters_;
    TimePoint next_look_ = kNever;
    std::map<uint64_t, std::unique_ptr<Request>> requests_; // by the ids of their calls
    PortCounts ordered_ports_;                              // how many of ordered_ name each
    Conversations silent_;                                  // their order has yet to come
    Conversations ordered_;                                 // their rings have yet to come
    Conversations listening_;
    std::list<Relay> relays_;
};

// Nothing if it has yet to come. Throws Failure, with FI_ECONNREFUSED if the client has closed the socket.
std::optional<proxy::Order> receive_order(const shm::Socket& socket);

// Answers an order with an error, as far as the socket takes it.
void send_refusal(const shm::Socket& socket, int error, const char* reason) noexcept;

} // namespace ibx::proxyd
