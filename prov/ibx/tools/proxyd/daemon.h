#pragma once

#include "client.h"
#include "door.h"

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
    Door door_;
    std::optional<Loop::Watch> door_watch_;
    TimePoint door_opens_{};
    RationedLog door_refusals_; // apart, so that strangers cannot crowd out the lines about clients
    RationedLog client_refusals_;
    Surroundings surroundings_;
    List<Relay> unsettled_;
    std::list<Client> clients_;
};

} // namespace ibx::proxyd
