#pragma once

#include <list>

#include "options.h"
#include "process.h"
#include "relay.h"
#include "support/rationed_log.h"

namespace ibx::proxyd {

struct Surroundings {
    const Options& options;
    const Settings& settings;
    Loop& loop;
    RationedLog& refusals;
};

// All that the daemon holds for one process. Nothing here is named by an id that another could guess:
// each listener, request and connection is reached only through its own socket.
class Client {
public:
    Client(const Surroundings& surroundings, const Process& process)
        : around_(surroundings), process_(process), adapters_(surroundings.loop, surroundings.settings) {}

    const Process& process() const { return process_; }
    bool holds_nothing() const { return conversations_.empty() && relays_.empty(); }

    // Takes a socket on which an order is to come. Past a limit it throws Failure, and leaves the socket.
    void add(shm::Socket& socket) { await_packet(converse(socket)); }

    void forget_finished_relays();

    // Closes the sockets whose order or rings are overdue. Says when it next must run.
    TimePoint expire(TimePoint now) noexcept;

private:
    // A socket that is not yet a connection, or never will be one.
    struct Conversation {
        shm::Socket socket;
        std::optional<proxy::Order> order;  // once it has come
        std::unique_ptr<Request> request;   // the peer's, which this socket is to answer
        std::unique_ptr<Listener> listener; // after `listen`
        TimePoint deadline = kNever;        // while an order or rings are due
        std::optional<Loop::Watch> socket_watch;
        std::optional<Loop::Watch> listener_watch;
    };

    Conversation& converse(shm::Socket& socket);
    void await_packet(Conversation& conversation);
    void hear(Conversation& conversation) noexcept;
    bool take_order(Conversation& conversation);
    void list_ports(const Conversation& conversation) const;
    void listen(Conversation& conversation);
    void pass_requests_on(Conversation& listening) noexcept;
    void invite_rings(Conversation& conversation);
    bool start_relay(Conversation& conversation);
    void check_limits(const proxy::Order& order) const;

    const Surroundings& around_;
    const Process process_;
    std::optional<Loop::DrivenLink> rings_; // its own, so that it shares no doorbell with another client
    Adapters adapters_;
    TimePoint next_deadline_ = kNever; // no conversation's is earlier
    std::list<Conversation> conversations_;
    std::list<Relay> relays_;
};

// Answers an order with an error, as far as the socket takes it.
void send_refusal(const shm::Socket& socket, int error, const char* reason) noexcept;

} // namespace ibx::proxyd
