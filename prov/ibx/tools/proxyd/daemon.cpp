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

} // namespace

Daemon::Daemon(const Options& options, const Settings& settings)
    : loop_(options.spin),
      signals_(catch_termination()),
      signal_watch_(loop_, signals_.get(), [this] { loop_.stop(); }),
      server_socket_(options),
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
        caller = server_socket_.socket().accept();
        if (caller) client_for(Process::calling(caller)).add(caller);
    } catch (const std::exception& caught) {
        caller_refusals_.error("refused a caller: ", caught.what());
        if (caller) return send_refusal(caller, code_of(caught), caught.what());
        server_watch_.reset(); // out of descriptors; the caller waits in the backlog
        door_opens_ = now() + 1s;
    }
}

void Daemon::on_event(const LinkEvent& event) noexcept {
    Relay& relay = *static_cast<Relay*>(event.connection->owner);
    if (relay.on_event(event, client_refusals_) && !relay.linked()) unsettled_.push_back(relay);
}

TimePoint Daemon::tidy(TimePoint now) noexcept {
    for (Relay& relay : unsettled_) {
        if (!relay.settle()) relay.unlink();
        if (relay.finished()) relay.destroy();
    }
    TimePoint next = kNever;
    for (Client& client : clients_) next = std::min(next, client.tidy(now));
    clients_.remove_if([](const Client& client) { return client.holds_nothing(); });

    try {
        if (!server_watch_ && now >= door_opens_)
            server_watch_.emplace(loop_, server_socket_.socket().fd(), [this] { admit(); });
    } catch (const std::exception&) {
        door_opens_ = now + 1s;
    }
    return std::min(next, !unsettled_.empty() ? now + 1ms : server_watch_ ? kNever : door_opens_);
}

} // namespace ibx::proxyd
