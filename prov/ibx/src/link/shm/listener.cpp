#include "link/shm/listener.h"

#include <fcntl.h>
#include <sys/epoll.h>

#include <algorithm>

#include "support/failure.h"
#include "support/log.h"

namespace ibx::shm {
namespace {

constexpr size_t kMaxSilentCallers = 256;
constexpr int kStepsPerCall = 1024; // so that a flood of bad callers cannot keep the thread

UniqueFd copy_of(int fd) { return UniqueFd(fcntl(fd, F_DUPFD_CLOEXEC, 0)); }

} // namespace

void ShmRequest::reject(Bytes greeting) noexcept {
    try {
        send_handshake(socket,
                       {.kind = Handshake::Kind::reject, .greeting = {greeting.begin(), greeting.end()}}, {});
    } catch (const std::exception& caught) {
        log::info("refusing ", handshake.source, " without a greeting: ", caught.what());
    }
    socket = {};
}

ShmListener::ShmListener(Socket bound, const Address& address)
    : socket_(std::move(bound)), address_(address), spare_(copy_of(watched_.fd())) {
    socket_.listen();
    watched_.add(socket_.fd(), &socket_);
}

std::unique_ptr<Request> ShmListener::next() noexcept {
    epoll_event ready;
    for (int step = 0; step < kStepsPerCall && epoll_wait(fd(), &ready, 1, 0) == 1; ++step) {
        const auto is_ready = [&](const Socket& caller) { return &caller == ready.data.ptr; };
        const auto caller = std::find_if(callers_.begin(), callers_.end(), is_ready);
        try {
            if (caller == callers_.end()) {
                admit_caller();
            } else if (std::unique_ptr<Request> request = hear(caller)) {
                return request;
            }
        } catch (const std::exception& caught) {
            complain(caught);
        }
    }
    return nullptr;
}

void ShmListener::admit_caller() {
    Socket caller;
    try {
        caller = socket_.accept();
    } catch (const Failure&) {
        turn_caller_away();
        throw;
    }
    if (!caller) return;
    const uid_t user = caller.peer().uid;
    if (user != geteuid()) {
        fail(FI_EACCES, "it came from user ", user, ", who is not served here");
    }
    if (callers_.size() == kMaxSilentCallers) take(callers_.begin());

    Callers admitted;
    const Socket& socket = admitted.emplace_back(std::move(caller));
    watched_.add(socket.fd(), &admitted.back());
    callers_.splice(callers_.end(), admitted);
}

// Left in the backlog, it would keep fd() readable and hear nothing.
void ShmListener::turn_caller_away() noexcept {
    spare_ = {};
    { const UniqueFd refused(accept4(socket_.fd(), nullptr, nullptr, SOCK_CLOEXEC)); }
    spare_ = copy_of(watched_.fd());
}

std::unique_ptr<Request> ShmListener::hear(Callers::iterator caller) {
    Socket socket = take(caller);
    std::optional<ReceivedHandshake> handshake = receive_handshake(socket);
    if (!handshake || handshake->kind != Handshake::Kind::connect || !handshake->destination.valid()) {
        fail(EPROTO, "the peer's first packet is not a request to connect");
    }
    return std::make_unique<ShmRequest>(std::move(socket), std::move(*handshake));
}

Socket ShmListener::take(Callers::iterator caller) noexcept {
    Socket socket = std::move(*caller);
    callers_.erase(caller);
    watched_.remove(socket.fd());
    return socket;
}

// A refused caller tries again, so one line stands for a run of failures with one cause.
void ShmListener::complain(const std::exception& caught) noexcept {
    const int code = code_of(caught);
    if (code == FI_ECONNREFUSED || std::exchange(last_complaint_, code) == code) return;
    log::error("dropped a shared-memory connection to ", address_, ": ", caught.what());
}

} // namespace ibx::shm
