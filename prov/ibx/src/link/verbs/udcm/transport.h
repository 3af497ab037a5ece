#pragma once

#include <map>

#include "link/verbs/udcm/ud_qp.h"
#include "support/runtime.h"

// Sends and receives the messages of one port, and outlasts its queue pair and its adapter. What it gives has
// been checked against the packet's own addresses.
namespace ibx::verbs::udcm {

// The way to one peer's connection manager. The handle is made when it is first needed.
struct Way {
    ibv_ah_attr path{};
    uint32_t qp_num = 0;
    AddressHandle handle;
};

struct Arrival {
    Message message; // its source and its destination have their locators
    uint8_t service_level;
};

class Transport {
public:
    enum class Outcome : uint8_t { sent, no_room, no_route };

    struct Counts {
        uint64_t sent, resent, dropped;
    };

    // Throws Failure.
    Transport(const Port& port, const TableChoice& choice, const FdSet& watcher, void* note);

    bool is_open() const { return qp_.has_value(); }
    // Throws Failure unless it is open. The tables are valid until the next tend().
    const PortTables& tables() const;
    Locator locator() const { return locator_; }

    // Nothing if `local` is not an address of the port, or the port is not open.
    std::optional<Way> way(const Address& local, const Address& remote,
                           TrafficClass traffic_class) const noexcept;
    Outcome send(const Message& message, Way& way) noexcept;
    bool flush() noexcept { return qp_ && qp_->flush(); } // as UdQp's

    // Follows the adapter. False while the port is not open: all address handles must then be given up, and
    // this be called again at next_look().
    bool tend(TimePoint now) noexcept;
    TimePoint next_look() const { return qp_ ? kNever : reopen_at_; }
    // False if no datagram was waiting. `arrival` is empty for one that has been dropped.
    bool receive(std::optional<Arrival>& arrival) noexcept;

    const Port port;
    const TableChoice choice;
    Counts counts{};

private:
    bool resolve(Way& way, const Address& remote) noexcept;
    bool has_true_addresses(const Message& message, const Datagram& datagram) const;
    void follow_locator() noexcept;

    const FdSet& watcher_;
    void* const note_;
    std::optional<UdQp> qp_;
    Locator locator_;
    TimePoint reopen_at_{};
    std::map<Address::Ip, TimePoint> silent_neighbours_; // and until when they are not asked for again
    bool told_of_other_version_ = false;
};

} // namespace ibx::verbs::udcm
