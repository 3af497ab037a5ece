#include "daemon.h"

#include <sys/signalfd.h>

#include <csignal>

#include "support/failure.h"

namespace ibx::proxyd {
namespace {

using namespace std::chrono_literals;

UniqueFd catch_termination() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    return UniqueFd(checked(signalfd(-1, &signals, SFD_CLOEXEC), "watching for signals"));
}

// Closing a socket with a packet unread would reset it, and the caller would never see the reason.
void turn_away(const shm::Socket& caller, const std::exception& cause) {
    send_refusal(caller, code_of(cause), cause.what());
    shutdown(caller.fd(), SHUT_RD);
    caller.discard_nudges();
}

} // namespace

Daemon::Daemon(const Options& options, const Settings& settings)
    : loop_(options.spin),
      signals_(catch_termination()),
      signal_watch_(loop_, signals_.get(), [this] { loop_.stop(); }),
      door_(options),
      surroundings_{options, settings, loop_, client_refusals_} {}

Client& Daemon::client_for(const Process& process) {
    const Options& options = surroundings_.options;
    if (std::find(options.users.begin(), options.users.end(), process.user) == options.users.end()) {
        fail(FI_EACCES, "user ", process.user, " is not served; start the daemon with --allow-user ",
             process.user);
    }
    size_t of_same_user = 0;
    for (Client& client : clients_) {
        if (client.process() == process) return client;
        of_same_user += client.process().user == process.user;
    }
    if (clients_.size() >= options.most_clients) {
        fail(FI_ENOSPC, "all ", options.most_clients,
             " places for processes are taken; raise the daemon's --max-clients");
    }
    if (of_same_user >= options.most_clients_per_user) {
        fail(FI_ENOSPC, "a user may have ", options.most_clients_per_user,
             " processes served; raise the daemon's --max-user-clients");
    }
    return clients_.emplace_back(surroundings_, process);
}

void Daemon::admit() noexcept {
    shm::Socket caller;
    try {
        caller = door_.socket().accept();
        if (caller) client_for(Process::calling(caller)).add(caller);
    } catch (const std::exception& caught) {
        door_refusals_.error("refused a caller: ", caught.what());
        if (caller) return turn_away(caller, caught);
        door_watch_.reset(); // out of descriptors; the caller waits in the backlog
        door_opens_ = now() + 1s;
    }
}

void Daemon::on_event(const LinkEvent& event) noexcept {
    Relay& relay = *static_cast<Relay*>(event.connection->owner);
    if (relay.on_event(event) && !relay.linked()) unsettled_.push_back(relay);
}

TimePoint Daemon::tidy(TimePoint now) noexcept {
    bool any_finished = false;
    for (Relay& relay : unsettled_) {
        if (!relay.settle(now)) relay.unlink();
        any_finished |= relay.finished();
    }
    if (any_finished) {
        for (Client& client : clients_) client.forget_finished_relays();
    }
    TimePoint next = kNever;
    for (Client& client : clients_) next = std::min(next, client.expire(now));
    clients_.remove_if([](const Client& client) { return client.holds_nothing(); });

    try {
        if (!door_watch_ && now >= door_opens_)
            door_watch_.emplace(loop_, door_.socket().fd(), [this] { admit(); });
    } catch (const std::exception&) {
        door_opens_ = now + 1s;
    }
    return std::min(next, !unsettled_.empty() ? now + 1ms : door_watch_ ? kNever : door_opens_);
}

} // namespace ibx::proxyd
