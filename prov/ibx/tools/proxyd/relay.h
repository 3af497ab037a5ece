#pragma once

#include <deque>
#include <list>

#include "adapters.h"
#include "link/proxy/wire.h"
#include "support/countdown.h"
#include "support/rationed_log.h"

// The data path of one proxied connection.
namespace ibx::proxyd {

// Joins a client's rings to a verbs connection. A frame is copied once, from the one to the other; only
// while that side has no room does it wait here, and then its sender is held back.
class Relay : public Hook<> {
public:
    explicit Relay(ConnectionHandle client);

    // Makes one in `home`. One of the next two calls follows at once.
    static Relay& add_to(std::list<Relay>& home, ConnectionHandle client);
    void join(std::shared_ptr<Adapter> adapter, ConnectionHandle peer);
    void end_peer(int error, std::string_view reason, Bytes greeting = {});

    // Whether the relay now needs settle().
    bool on_event(const LinkEvent& event, RationedLog& log) noexcept;

    // Does what no event will prompt. False once there is nothing more of that kind.
    bool settle() noexcept;

    bool finished() const { return !client_ && !adapter_; }
    void destroy() noexcept { home_->erase(place_); }

private:
    using Record = proxy::Record;

    struct Entry {
        Record::Type type;
        std::vector<std::byte> body;
    };

    void on_client_event(const LinkEvent& event);
    void on_peer_event(const LinkEvent& event);
    void take_request(Bytes entry);
    bool forward(Record::Type type, Bytes body);
    void forward_waiting();
    void tell(Record::Type type, Bytes body = {});
    bool write_record(Record::Type type, Bytes body);
    void tell_waiting();
    bool unsettled() const;

    ConnectionHandle client_;
    std::shared_ptr<Adapter> adapter_; // outlives peer_, until settle()
    ConnectionHandle peer_;
    size_t max_frame_ = 0; // 0 until the peer is up, so that no request is valid before
    std::deque<Entry> to_peer_;
    std::deque<Entry> to_client_;
    unsigned held_ = 0;      // requests whose completion the client has not been told
    unsigned completed_ = 0; // of those, the ones that have left
    size_t unrung_bytes_ = 0;
    std::optional<Countdown> linger_;
    std::list<Relay>* home_ = nullptr;
    std::list<Relay>::iterator place_;
};

} // namespace ibx::proxyd
