// RC and UD queue pairs. queue_pair.cpp has their life cycle, and posting.cpp checks work requests.
// transport.cpp carries out those of RC, and datagram.cpp those of UD.
#pragma once

#include <algorithm>
#include <map>
#include <memory>

#include "sim/addressing.h"
#include "sim/device.h"
#include "sim/region.h"

namespace ibx::sim {

constexpr uint8_t kEndlessRetries = 7;
constexpr uint32_t kPsnMask = (1U << 24) - 1;
// Only root may give a queue pair such a Q_Key. In a work request it stands for the sender's own.
constexpr uint32_t kControlledQkey = 1U << 31;

inline uint32_t packets_in(size_t size) { return std::max<size_t>(1, (size + kMtu - 1) / kMtu); }

// The packet sequence numbers of one direction.
struct Psns {
    uint32_t reported() const;

    uint32_t first = 0;
    uint32_t used = 0;
};

// What a move to this state has to set, and may set.
int attributes_needed_for(ibv_qp_type type, ibv_qp_state state);

struct ReceiveQueue {
    struct Request {
        uint64_t id;
        std::vector<ibv_sge> entries;
    };

    void wake_senders();

    uint32_t capacity = 0;
    uint32_t most_entries = 0;
    std::list<Request> requests;
    std::vector<uint32_t> waiting_senders;
};

struct SharedReceiveQueue : ibv_srq {
    ReceiveQueue receives;
    uint32_t limit = 0;
    size_t users = 0;
    FetchedEvents fetched;
};

struct Work {
    bool is_read() const { return request.opcode == IBV_WR_RDMA_READ; }
    bool is_send() const { return request.opcode == IBV_WR_SEND || request.opcode == IBV_WR_SEND_WITH_IMM; }
    bool is_write() const { return !is_read() && !is_send(); }
    bool has_immediate() const {
        return request.opcode == IBV_WR_SEND_WITH_IMM || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    bool needs_receive() const { return is_send() || has_immediate(); }
    bool has(ibv_send_flags flag) const { return request.send_flags & flag; }
    ibv_sge remote_range() const { return {request.wr.rdma.remote_addr, size, request.wr.rdma.rkey}; }

    ibv_send_wr request{}; // whose pointers are stale
    std::vector<ibv_sge> entries;
    uint32_t size = 0;
    uint64_t sequence = 0;
    // Set once the adapter has its own copy.
    std::optional<std::vector<std::byte>> payload;
    std::shared_ptr<const ibv_ah_attr> path; // of a datagram, until it leaves
    bool lent = false;
    bool injected = false;
    unsigned rnr_retries = 0;
    std::optional<ibv_wc_status> outcome;
    uint32_t landed = 0; // bytes of a WRITE that are in the responder's memory
    // With limited rates: the bytes that have crossed the wire, and those that will have at `burst_ends`.
    uint32_t carried = 0;
    uint32_t booked = 0;
    Span burst_ends{};
};

using WorkList = std::list<std::shared_ptr<Work>>;

struct Datagram {
    ibv_wc completion; // as far as the sender decides it
    Grh grh;
    std::vector<std::byte> bytes;
    bool solicited = false;
    bool forged = false; // by a test, so that it is nobody's fault if it does not fit
};

Datagram make_datagram(uint32_t from, const Adapter& adapter, const ibv_ah_attr& path,
                       std::vector<std::byte> bytes);

struct QueuePair : ibv_qp, Actor {
    QueuePair() : ibv_qp{} {}

    Adapter& adapter() const { return adapter_of(context); }
    bool is_datagram() const { return qp_type == IBV_QPT_UD; }
    uint16_t pkey() const { return adapter().shape.pkeys[pkey_index]; }
    ReceiveQueue& receives() { return srq ? static_cast<SharedReceiveQueue*>(srq)->receives : own_receives; }
    void raise(ibv_event_type event) { context_of(context).raise(event, static_cast<ibv_qp*>(this)); }
    void set_state(ibv_qp_state next);
    // One of the steps up to IBV_QPS_RTS. Gives an error number, or 0.
    int move_on(ibv_qp_state next, const ibv_qp_attr& attributes, int mask);
    // An error that the owner did not ask for.
    void break_down(ibv_event_type event);
    void flush();
    void reach_last_wqe(bool was_receiving);
    // What TCP has taken still arrives after an orderly close.
    void drain_wire();
    // As this queue pair stops, hands some of what is on the wire to the peer, to land later.
    void leave_late_packets();
    // Takes the acknowledgements that are on their way, for the requests before this one.
    void take_acknowledgements(uint64_t before_sequence = ~uint64_t{0});
    void note_changed_path();
    void run_retry_timer(Span span);
    Span time_to_retry() const;
    void note_doorbell();
    // A datagram is on its way to this queue pair.
    void expect(Datagram datagram, bool on_detour);

    ibv_qp_cap capacities{};
    bool signals_all = false;
    FetchedEvents fetched;
    ReceiveQueue own_receives;
    uint16_t pkey_index = 0;
    uint32_t qkey = 0;
    unsigned remote_rights = 0;
    ibv_ah_attr path{};

    // Settled by the connection manager.
    uint32_t id_number = 0;
    uint32_t peer_number = 0;
    uint16_t listener_port = 0;
    bool connector = false;
    bool established = false;
    uint8_t initiator_depth = 0;
    uint8_t responder_resources = 0;
    uint8_t rnr_retries = 0;
    uint8_t rnr_timer = 0;
    uint8_t ack_timeout = 0;
    uint8_t retries = 0;
    uint8_t service_level = 0;
    uint8_t type_of_service = 0;

    Psns sent;
    Psns received;
    bool heard_from_peer = false;
    bool acknowledgements_lost = false;
    uint64_t sends_posted = 0;
    uint64_t sends_retired = 0;
    uint64_t last_signalled = 0;
    size_t unsignalled_tail = 0;
    size_t reads_in_flight = 0;

    // A work request is in `unreported` from its post to its completion, and passes through the others in
    // turn.
    WorkList unreported;
    WorkList unstarted;
    WorkList on_wire;
    WorkList unacknowledged;
    WorkList unanswered_reads;

private:
    bool step() override;
    bool start_next();
    bool deliver_next();
    bool acknowledge_next();
    bool answer_read();
    bool report_next();
    bool land_late_packets();

    bool step_datagrams();
    bool send_datagram();
    bool land_datagram();
    bool admits(const QueuePair& sender, const Work& work, const ibv_ah_attr& taken) const;
    void end_detours();
    std::list<Datagram> arriving_;
    std::list<Datagram> detoured_;
    uint64_t overtakers_left_ = 0;
    bool detour_timer_runs_ = false;

    // The oldest request, or the answer to it, was lost.
    struct Loss {
        bool awaits_retry = false;
        unsigned retries = 0;
        Span waited{};
    } loss_;
    Adapter* peer_adapter_ = nullptr; // known from the first packet on, and after the peer is gone
    // What the peer had on the wire when it stopped.
    WorkList late_;
    Span late_until_{};

    QueuePair* responder() const;
    bool is_set_up_for(const QueuePair& peer) const;
    Span retry_wait() const;
    bool waits_for_retry();
    uint32_t carry(Work& work, Adapter& from, Adapter& to) const;
    std::optional<ibv_wc_status> deliver(Work& work);
    ibv_wc_status deliver_read(const Work& work, QueuePair& peer);
    ibv_wc_status refuse_in_turn(QueuePair& peer);
    bool spend_rnr_retry(Work& work);
    std::optional<ibv_wc_status> wait_for_receive(const Work& work, QueuePair& peer);
    // These two run on the responder. The second lands a WRITE up to the offset `end`, unless its key is
    // wrong.
    ibv_wc_status take_send(const Work& work, const Extents& source);
    bool take_write(Work& work, const Extents& source, uint32_t end);
    void note_arrival(Adapter& from);
    void count_bytes(size_t size) const;
    ibv_wc_status fetch(const Work& work);
    std::optional<Extents> source_of(Work& work);
    void finish(Work& work, ibv_wc_status status);
    void report(const Work& work, ibv_wc_status status);
};

std::map<uint32_t, QueuePair*>& every_queue_pair();
QueuePair* find_queue_pair(uint32_t number);
inline QueuePair& pair_of(ibv_qp* pair) { return *static_cast<QueuePair*>(pair); }
ReceiveQueue::Request take_receive(QueuePair& pair);

// These two expect the lock to be held.
QueuePair* create_queue_pair(std::string_view call, ibv_pd* domain, ibv_qp_init_attr& attributes);
void destroy_queue_pair(QueuePair* pair);

int post_send(ibv_qp* pair, ibv_send_wr* chain, ibv_send_wr** refused);
int post_receive(ibv_qp* pair, ibv_recv_wr* chain, ibv_recv_wr** refused);
int post_shared_receive(ibv_srq* queue, ibv_recv_wr* chain, ibv_recv_wr** refused);

} // namespace ibx::sim
