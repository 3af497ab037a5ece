#include "link/shm/listener.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "support/failure.h"
#include "support/log.h"

namespace ibx::shm {
namespace {

constexpr size_t kMaxSilentCallers = 256;
constexpr int kCallersAtOnce = 64; // so that a flood of bad callers cannot keep the thread

} // namespace

void ShmRequest::reject(Bytes greeting) noexcept {
    try {
        send_handshake(socket,
                       {.kind = Handshake::Kind::reject, .greeting = {greeting.begin(), greeting.end()}});
    } catch (const std::exception& caught) {
        log::info("refusing ", handshake.source, " without a greeting: ", caught.what());
    }
    socket = {};
}

ShmListener::ShmListener(Socket bound, const Address& address)
    : socket_(std::move(bound)), address_(address) {
    socket_.listen();
}

void ShmListener::watch(const FdSet& watcher, void* note) {
    watcher_ = &watcher;
    note_ = note;
    watcher.add(fd(), note);
    for (const Socket& caller : silent_) watcher.add(caller.fd(), note);
}

void ShmListener::unwatch(const FdSet& watcher) noexcept {
    watcher.remove(fd());
    for (const Socket& caller : silent_) watcher.remove(caller.fd());
    watcher_ = nullptr;
}

std::unique_ptr<Request> ShmListener::next() noexcept {
    for (int callers = 0; callers < kCallersAtOnce; ++callers) {
        try {
            Socket caller = take_readable_caller();
            if (!caller) caller = admit_caller();
            if (!caller) break;
            if (std::unique_ptr<Request> request = read_first_packet(std::move(caller))) return request;
        } catch (const std::exception& caught) {
            dropped_callers_.note(address_, caught);
        }
    }
    return nullptr;
}

Socket ShmListener::take_readable_caller() noexcept {
    std::array<pollfd, kMaxSilentCallers> states;
    const auto end = std::transform(silent_.begin(), silent_.end(), states.begin(), [](const Socket& caller) {
        return pollfd{.fd = caller.fd(), .events = POLLIN};
    });
    if (silent_.empty() || poll(states.data(), silent_.size(), 0) <= 0) return {};
    const auto readable =
        std::find_if(states.begin(), end, [](const pollfd& state) { return state.revents != 0; });
    return take_silent(readable - states.begin());
}

Socket ShmListener::take_silent(size_t index) noexcept {
    Socket caller = std::move(silent_[index]);
    silent_.erase(silent_.begin() + index);
    if (watcher_) watcher_->remove(caller.fd());
    return caller;
}

Socket ShmListener::admit_caller() const {
    Socket caller;
    try {
        caller = socket_.accept();
    } catch (const Failure&) {
        // Left in the backlog, it would keep fd() readable and hear nothing.
        if (socket_.refuse_caller()) throw;
    }
    if (caller && caller.peer().uid != geteuid())
        fail(FI_EACCES, "it came from user ", caller.peer().uid, ", who is not served here");
    return caller;
}

std::unique_ptr<Request> ShmListener::read_first_packet(Socket caller) {
    std::optional<ReceivedHandshake> handshake = receive_handshake(caller);
    if (!handshake) {
        if (silent_.size() == kMaxSilentCallers) take_silent(0);
        if (watcher_) watcher_->add(caller.fd(), note_);
        silent_.push_back(std::move(caller));
        return nullptr;
    }
    if (handshake->kind != Handshake::Kind::connect || !handshake->destination.valid())
        fail(EPROTO, "the peer's first packet is not a request to connect");
    return std::make_unique<ShmRequest>(std::move(caller), std::move(*handshake));
}

} // namespace ibx::shm
