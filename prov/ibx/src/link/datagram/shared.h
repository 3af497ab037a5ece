#pragma once

#include "link/datagram/queue_pair.h"
#include "link/datagram/receiver.h"
#include "link/datagram/sender.h"
#include "link/datagram/timer_wheel.h"
#include "link/verbs/cm.h"
#include "link/verbs/work_lists.h"
#include "support/rationed_log.h"

// What the connections of one datagram link share. The link and its connections both work on this, so a
// connection never calls the link.
namespace ibx::datagram {

class DatagramConnection;

constexpr char kRefused[] = "it refused a work request";

// All that the link keeps of a peer for good. While the connection is dormant, there is nothing else.
struct Association {
    uint64_t key = 0;       // 0 while the slot is free, or the peer has not accepted
    void* holder = nullptr; // its DatagramConnection, or whoever keeps it dormant
    Path* path = nullptr;   // null until the peer has been heard
    Slot peer_slot{};       // or the next free one
    uint32_t peer_qp : 24 = 0;
    uint32_t mtu_units : 7 = 0;
    uint32_t dormant : 1 = false;
    // These three are up to date only while it is dormant.
    Sender::Counts sent;
    Receiver::Counts received;
    uint32_t frames = 0;
};

// Entries never move, as in a deque, but finding one takes only a shift and a mask.
class AssociationTable {
public:
    size_t size() const { return size_; }
    Association& operator[](Slot slot) { return (*blocks_[size_t(slot) / kBlock])[size_t(slot) % kBlock]; }
    void push_back(const Association& association) {
        if (size_ % kBlock == 0) blocks_.push_back(std::make_unique<Block>());
        (*this)[Slot(size_++)] = association;
    }

private:
    static constexpr size_t kBlock = 16;
    using Block = std::array<Association, kBlock>;

    std::vector<std::unique_ptr<Block>> blocks_;
    size_t size_ = 0;
};

// A goodbye that waits for a send slot. It counts as a user of its path.
struct Goodbye {
    Header header;
    Path* path;
    uint32_t peer_qp;
};

struct Alive;
struct Scheduled;
struct Waiting;

struct Counts {
    void report(Statistics& statistics) const;

    uint64_t frames, packets, resends, reports, drops, duplicates, bytes;
};

struct Shared {
    Shared(std::shared_ptr<verbs::Adapter> its_adapter, const Settings& link_settings, uint32_t inline_bytes,
           Counts& kept_counts, WakeEvent& wake, EventFd& service);

    Association* find(Slot slot) { return size_t(slot) < table.size() ? &table[slot] : nullptr; }
    Slot add_association(); // throws bad_alloc
    void free_association(Slot slot) noexcept;
    // Readies the queue pair for the partition of that id, and for one more peer. Throws Failure.
    void start_for(verbs::Id& id);
    Path& acquire_path(ibv_ah_attr attributes); // throws Failure
    void drop_dormant() noexcept;
    // It may be lost. The peer then finds this side silent, and dials to learn why.
    void say_goodbye(const Association& to, const Header& header) noexcept;
    void send_goodbyes() noexcept;
    bool owes_goodbyes() const {
        return !fatal_error && (!goodbyes.empty() || qp.completed() < last_goodbye);
    }
    void on_sent(uint64_t wr) noexcept {
        qp.on_sent(wr);
        if (!goodbyes.empty()) send_goodbyes();
    }
    Header header_of_dormant(const Association& association, PacketType type) const;

    // The caller has checked QueuePair::can_send().
    [[gnu::always_inline]] void post(const Association& to, const Header& header, Bytes payload) noexcept {
        if (!qp.send(header, payload, *to.path, to.peer_qp)) [[unlikely]]
            fail(kRefused);
    }
    void fail(const char* why) noexcept;
    void need_poll() noexcept {
        has_work = true;
        wake_event.signal();
    }
    // Has service() run soon.
    void remind() noexcept {
        if (!std::exchange(reminded, true)) service_event.signal();
    }

    // Half of the buffers are shared out among the peers that have sent lately.
    void note_sender() noexcept;
    void begin_epoch() noexcept;

    const Settings& settings;
    const std::shared_ptr<verbs::Adapter> adapter;
    Counts& counts;
    QueuePair qp;
    Chunks chunks;
    const verbs::SharedChannel channel;
    WakeEvent& wake_event; // wakes a sleeper for an event that no completion announces
    EventFd& service_event;

    AssociationTable table;
    size_t associations = 0;
    Slot first_free{}; // the end of the table if there is none

    verbs::EventBatch events;
    TimerWheel<DatagramConnection> timers;
    List<DatagramConnection, Alive> alive;
    List<DatagramConnection, Alive> closed;        // are freed when the batch in hand comes back
    List<DatagramConnection, Scheduled> scheduled; // have events to give, or something to send
    List<DatagramConnection, Waiting> starved;     // wait for a send slot or a buffer
    List<DatagramConnection, Waiting> undialled;   // wait for the cap on calls in flight
    std::vector<Goodbye> goodbyes;
    uint64_t last_goodbye = 0; // its WR
    size_t awake = 0;          // the length of `alive`
    unsigned calls_in_flight = 0;
    bool reminded = false;
    bool has_work = false; // for the next poll, other than the CQ
    const char* fatal_error = nullptr;
    RationedLog failures;
    TimePoint next_drop{};

    uint8_t window = 2; // for each peer
    uint16_t epoch = 1;
    unsigned senders = 0; // in this epoch
    unsigned earlier_senders = 0;
};

} // namespace ibx::datagram
