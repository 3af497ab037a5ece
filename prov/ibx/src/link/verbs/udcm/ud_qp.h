#pragma once

#include "link/device.h"
#include "link/verbs/contexts.h"
#include "link/verbs/udcm/message.h"
#include "link/verbs/udcm/port_tables.h"

// The connection manager's UD queue pair, with a context of its own, since a listener belongs to no domain.
// It delivers each message at most once for each time that it is sent, and in any order.
namespace ibx::verbs::udcm {

using AddressHandle = std::shared_ptr<ibv_ah>;

struct Datagram {
    Bytes payload;      // valid until the next receive()
    Bytes route_header; // empty if it came with none
    Locator sender;     // without its P_Key
    uint8_t service_level;
};

class UdQp {
public:
    // `watcher` gives `note` whenever there may be something for receive() or tend(). Throws Failure.
    UdQp(const Port& port, const TableChoice& choice, const FdSet& watcher, void* note);
    UdQp(const UdQp&) = delete;
    ~UdQp();

    const PortTables& tables() const { return tables_; }
    Locator locator() const;

    // Null, with errno set, if it fails. On RoCE the kernel resolves the neighbour, which can take a second.
    AddressHandle create_address_handle(ibv_ah_attr path) noexcept;
    // False if the send queue is full.
    bool send(const Message& message, const AddressHandle& handle, uint32_t qp_num) noexcept;
    // Waits a moment for the sends to leave, and says whether they have.
    bool flush() noexcept;

    // Reads the adapter's events, and mends a queue pair that has failed, which keeps its number. Call it
    // before receive(). Throws Failure if this object is of no more use.
    void tend();
    std::optional<Datagram> receive() noexcept;

private:
    static constexpr unsigned kMostSends = 128;
    static constexpr unsigned kMostReceives = 256;

    void start();
    void restart();
    void post_receive(uint64_t slot) noexcept;
    void reap_sends() noexcept;
    void note_failure() noexcept;
    std::byte* buffer(uint64_t slot) const;
    void unwatch() noexcept;

    const unsigned port_number_;
    const TableChoice choice_;
    const FdSet& watcher_;
    const std::shared_ptr<ibv_context> context_;
    PortTables tables_;
    unsigned send_slots_;
    unsigned receive_slots_;
    std::shared_ptr<ibv_pd> pd_;
    Mapping buffers_;
    Handle<ibv_mr, ibv_dereg_mr> region_;
    std::array<AddressHandle, kMostSends> in_flight_; // of each send that has not completed
    Handle<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
    Handle<ibv_cq, ibv_destroy_cq> send_cq_;
    Handle<ibv_cq, ibv_destroy_cq> receive_cq_;
    Handle<ibv_qp, ibv_destroy_qp> qp_;
    EventFd failure_event_;
    uint64_t posted_ = 0;
    uint64_t completed_ = 0;
    std::optional<uint64_t> slot_in_hand_;
    bool has_failed_ = false;
};

} // namespace ibx::verbs::udcm
