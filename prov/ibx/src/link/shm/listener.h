#pragma once

#include "link/shm/dropped_caller_log.h"
#include "link/shm/handshake.h"

// Listens on an abstract Unix socket, and makes a Request of each caller that sends a valid connect. It
// admits only its own user, and never waits for a caller.
namespace ibx::shm {

struct ShmRequest final : Request {
    ShmRequest(Socket socket, Handshake handshake)
        : socket(std::move(socket)), handshake(std::move(handshake)) {}

    LinkKind kind() const override { return LinkKind::shm; }
    bool is_local() const override { return true; }
    Bytes greeting() const override { return handshake.greeting; }
    Address local_address() const override { return handshake.destination; }
    Address remote_address() const override { return handshake.source; }
    void reject(Bytes greeting) noexcept override;

    Socket socket;
    Handshake handshake;
};

class ShmListener final : public Listener {
public:
    ShmListener(Socket bound, const Address& address);

    Address address() const override { return address_; }
    int fd() const override { return socket_.fd(); }
    void watch(const FdSet& watcher, void* note) override;
    void unwatch(const FdSet& watcher) noexcept override;
    std::unique_ptr<Request> next() noexcept override;
    bool is_local() const override { return true; }

private:
    Socket take_readable_caller() noexcept;
    Socket take_silent(size_t index) noexcept;
    Socket admit_caller() const;
    std::unique_ptr<Request> read_first_packet(Socket caller);

    Socket socket_;
    Address address_;
    std::vector<Socket> silent_; // accepted, but their first packet has yet to come; oldest first
    const FdSet* watcher_ = nullptr;
    void* note_ = nullptr;
    DroppedCallerLog dropped_callers_;
};

} // namespace ibx::shm
