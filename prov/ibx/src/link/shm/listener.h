#pragma once

#include <list>

#include "link/shm/handshake.h"

namespace ibx::shm {

struct ShmRequest final : Request {
    ShmRequest(Socket socket, ReceivedHandshake handshake)
        : socket(std::move(socket)), handshake(std::move(handshake)) {}

    LinkKind kind() const override { return LinkKind::shm; }
    Bytes greeting() const override { return handshake.greeting; }
    Address local_address() const override { return handshake.destination; }
    Address remote_address() const override { return handshake.source; }
    void reject(Bytes greeting) noexcept override;

    Socket socket;
    ReceivedHandshake handshake;
};

class ShmListener final : public Listener {
public:
    // Only this process's own user gets in.
    ShmListener(Socket bound, const Address& address);

    Address address() const override { return address_; }
    int fd() const override { return watched_.fd(); }
    std::unique_ptr<Request> next() noexcept override;

private:
    using Callers = std::list<Socket>;

    void admit_caller();
    void turn_caller_away() noexcept;
    std::unique_ptr<Request> hear(Callers::iterator caller);
    Socket take(Callers::iterator caller) noexcept;
    void complain(const std::exception& caught) noexcept;

    Socket socket_;
    Address address_;
    FdSet watched_;
    Callers callers_; // accepted, but their handshake has yet to come; oldest first
    UniqueFd spare_;  // given up to turn a caller away when no descriptor is left
    int last_complaint_ = 0;
};

} // namespace ibx::shm
