#pragma once

#include <mutex>

#include "link/verbs/udcm/exchange.h"
#include "support/threads/cancellation.h"

// The connection manager of one port: it owns the exchanges and the listeners, and hands each message to the
// one that it is for. The process has one for each port in use, and the service thread drives them all.
namespace ibx::verbs::udcm {

// Where the requests for one port number and service go.
struct Listening {
    Address address; // may be the wildcard
    Inbox* inbox;
    size_t backlog;
    std::optional<size_t> service_level; // the caller's serves where these two are not set
    std::optional<size_t> type_of_service;
};

class Manager : public Hook<>, public std::enable_shared_from_this<Manager> {
public:
    // Guards all managers, with their exchanges and inboxes. It comes after a worker's lock. A manager must
    // not be let go of under it.
    class Lock {
    public:
        Lock() noexcept;
        ~Lock();

    private:
        Uncancellable uncancellable_;
        std::lock_guard<std::mutex> held_;
    };

    // Opens the port's manager if there is none. Call it without the lock. Throws Failure.
    static std::shared_ptr<Manager> of(const Port& port, const Settings& settings);
    ~Manager();

    const Transport& transport() const { return transport_; }

    // Reserves a port number on this host for as long as the socket is open, or picks one for port 0. The
    // socket is not open if the number is taken. Throws Failure.
    std::pair<Address, UniqueFd> claim(const Address& address);
    bool listen(Service service, const Listening& listening); // false if another does
    void stop_listening(Service service, uint16_t port) noexcept;

    // Throws Failure.
    Exchange& dial(Service service, const Address& local, const Address& remote, TrafficClass traffic_class);
    // The owner's last word on an exchange.
    void release(Exchange& exchange) noexcept;

private:
    class Loop;
    using Key = std::pair<uint64_t, bool>; // a process may hold both ends, so the id is not enough

    Manager(const Port& port, const Settings& settings);

    TimePoint serve(TimePoint now) noexcept;
    void on_arrival(const Arrival& arrival) noexcept;
    void on_new_request(const Arrival& arrival) noexcept;
    void answer_without_record(const Arrival& arrival, const Message& answer) noexcept;
    void destroy_if_finished(const Exchange& exchange) noexcept;
    void destroy(const Exchange& exchange) noexcept;
    void linger(Exchange& exchange) noexcept;
    uint16_t next_port(sa_family_t family, uint32_t& turn) const;
    void require_within_reach(const Address& local, const Address& remote) const;

    Transport transport_;
    Timers<Exchange> timers_;
    std::map<Key, Exchange> exchanges_;
    List<Exchange, Lingering> lingering_; // the callees' that have no owner, oldest first
    size_t lingering_count_ = 0;
    std::map<std::pair<Service, uint16_t>, Listening> listeners_;
    uint32_t listening_turn_ = 0;
    uint32_t calling_turn_;
    bool is_listed_ = false;
    bool has_input_ = true;
};

} // namespace ibx::verbs::udcm
