#pragma once

#include "client.h"
#include "server_socket.h"

// The top of ibx_proxyd, which owns the socket, the loop and the clients.
namespace ibx::proxyd {

// Lets clients in, and keeps their relays moving.
class Daemon final : Loop::Handler {
public:
    Daemon(const Options& options, const Settings& settings); // throws Failure

    // Returns after SIGTERM or SIGINT.
    void run() { loop_.run(*this); }

private:
    void admit() noexcept;
    Client& client_for(const Process& process);
    void on_event(const LinkEvent& event) noexcept override;
    TimePoint tidy(TimePoint now) noexcept override;

    Loop loop_;
    UniqueFd signals_;
    Loop::Watch signal_watch_;
    ServerSocket server_socket_;
    std::optional<Loop::Watch> server_watch_;
    TimePoint door_opens_{};
    RationedLog caller_refusals_; // apart, so that strangers cannot crowd out the lines about clients
    RationedLog client_refusals_;
    Surroundings surroundings_;
    List<Relay> unsettled_;
    std::list<Client> clients_;
};

} // namespace ibx::proxyd
