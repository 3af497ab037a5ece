#include "protocol/state_socket.h"

#include <unistd.h>

#include "protocol/inspect.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/unix_socket.h"

namespace ibx {
namespace {

class StateServer final : Service::Task {
public:
    void add(StateEntry& entry) {
        if (!started_.exchange(true)) start();
        const std::lock_guard lock(mutex_);
        entries_.push_back(entry);
    }

    void remove(StateEntry& entry) {
        const std::lock_guard lock(mutex_);
        entries_.remove(entry);
    }

private:
    // A job runs on without it: a process in another pid namespace may have the name.
    void start() try {
        socket_ = UniqueFd(
            checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "opening a socket"));
        const UnixAddress address('\0' + state_socket_name(geteuid(), getpid()));
        checked(bind(socket_.get(), address.get(), address.size()), "naming its socket");
        checked(listen(socket_.get(), 4), "listening");
        watched_.add(socket_.get());
        membership_.emplace(static_cast<Task&>(*this), watched_);
    } catch (const std::exception& caught) {
        socket_ = {};
        log::info("ibx_info --pid cannot see this process: ", caught.what());
    }

    std::string describe_process() {
        std::string text;
        const std::lock_guard lock(mutex_);
        for (const StateEntry& entry : entries_) {
            const BiasedLock::Visitor held(entry.engine.lock);
            for (const Endpoint& endpoint : entry.engine.endpoints) text += dump(endpoint);
        }
        return text.empty() ? "no endpoint is open\n" : text;
    }

    void answer(const UniqueFd& client) {
        if (peer_of(client.get()).uid != geteuid()) return;
        const timeval patience{.tv_usec = 200'000}; // a reader that stalls must not stall the job
        setsockopt(client.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
        const std::string text = describe_process();
        send(client.get(), text.data(), text.size(), MSG_NOSIGNAL);
    }

    TimePoint serve(TimePoint now, bool) noexcept override {
        try {
            const UniqueFd client(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
            if (!client && errno != EAGAIN) fail_from_errno("accepting");
            if (client) answer(client);
            if (std::exchange(resting_, false)) watched_.add(socket_.get());
            return kNever;
        } catch (const std::exception& caught) {
            log::warning("cannot give the state dump: ", caught.what());
            watched_.remove(socket_.get()); // or the waiting caller would keep the thread spinning
            resting_ = true;
            return now + std::chrono::seconds(1);
        }
    }

    std::atomic<bool> started_ = false;
    bool resting_ = false;
    std::mutex mutex_;
    List<StateEntry> entries_;
    UniqueFd socket_;
    FdSet watched_;
    std::optional<Service::Membership> membership_;
};

} // namespace

StateEntry::StateEntry(Engine& domain_engine) : engine(domain_engine) {
    per_process<StateServer>().add(*this);
}

StateEntry::~StateEntry() { per_process<StateServer>().remove(*this); }

} // namespace ibx
