// The rings that libmlx5 shares with an adapter. Each work queue entry (WQE) becomes a request to the
// simulated adapter, and each of its completions a completion queue entry (CQE). All of it needs the Lock.
#pragma once

#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>

#include <deque>

#include "mlx5/model/files.h"
#include "sim/world.h"
#include "support/handles.h"

namespace ibx::mlx5_model {

constexpr uint16_t kLargestWqe = 1024;
constexpr uint32_t kLongestQueue = 32768;

// What an event can be about. It is the context of its object in the simulated adapter.
struct Subject {
    uint64_t user_handle = 0;
    uint32_t events_reported = 0;
};

class Cq;

class CompletionChannel final : public File {
public:
    int read(void* event) override;

    sim::EventQueue<Cq*> events;
};

class Cq : public Subject {
public:
    Cq(ibv_cq* simulated, const mlx5_ib_create_cq& shape, std::shared_ptr<CompletionChannel> channel);
    ~Cq();

    bool write_entries();
    int resize(uint32_t entries, std::byte* ring);
    ibv_cq* simulated() const { return simulated_.get(); }
    uint32_t entry_size() const { return entry_size_; }

    uint32_t wakeups_reported = 0;
    bool ignores_overrun = false;

private:
    void write_entry(const ibv_wc& completion);
    mlx5_cqe64& next_entry();
    void publish(mlx5_cqe64& entry, uint8_t opcode, uint8_t flags);
    void take_arming();

    Handle<ibv_cq, ibv_destroy_cq> simulated_;
    std::shared_ptr<CompletionChannel> channel_;
    std::byte* ring_;
    __be32* doorbells_;
    uint32_t entries_;
    uint32_t entry_size_;
    uint32_t produced_ = 0;
    std::optional<uint32_t> armed_at_; // the consumer's index
    uint32_t wakeups_ = 0;
};

// The WQEs of a receive queue, shared or not.
struct ReceiveRing {
    std::byte* wqe(uint32_t index) const { return start + size_t{index} * stride; }
    std::vector<ibv_sge> entries_of(uint32_t index) const;

    std::byte* start;
    uint32_t count;
    uint32_t stride;
    uint32_t header; // bytes before the first data segment
    const __be32* doorbell;
    uint16_t taken = 0;
};

class Srq : public Subject {
public:
    Srq(ibv_srq* simulated, const mlx5_ib_create_srq& shape, uint32_t count, uint32_t entries);
    ~Srq();

    bool take_receives();
    ibv_srq* simulated() const { return simulated_.get(); }

private:
    Handle<ibv_srq, ibv_destroy_srq> simulated_;
    ReceiveRing ring_;
    uint16_t head_ = 0;
};

class Qp : public Subject {
public:
    Qp(ibv_qp* simulated, const mlx5_ib_create_qp& shape);
    ~Qp();
    static Qp& numbered(uint32_t number);

    void note_doorbell();
    bool take_sends();
    bool take_receives();
    // Keeps an arriving message for its CQE, if it fits there.
    void scatter_inline(std::vector<std::byte>& message);
    // Fills in what a CQE says of this queue pair and its WQE. Gives the flag of any inline scatter.
    uint8_t describe(const ibv_wc& completion, mlx5_cqe64& entry);
    ibv_qp* simulated() const { return simulated_.get(); }

private:
    std::vector<std::byte> copy_next_wqe() const;

    Handle<ibv_qp, ibv_destroy_qp> simulated_;
    ReceiveRing receives_;
    const std::byte* sends_;
    uint32_t send_blocks_;
    const __be32* send_doorbell_;
    uint32_t user_index_;
    uint32_t scatter_room_;
    std::deque<std::vector<std::byte>> scattered_;
    // These count the send queue's blocks of 64 bytes.
    uint16_t rung_ = 0;
    uint16_t taken_ = 0;
    uint16_t completed_ = 0;
};

template <typename Queue>
Queue& queue_with(void* context) {
    return *static_cast<Queue*>(static_cast<Subject*>(context));
}

// The wr_id that the model gives a request to the simulated adapter.
struct Ticket {
    uint16_t counter; // of the WQE
    uint16_t next;    // the counter of the following one
    uint8_t opcode;
    bool is_send;
    uint16_t unused;
};

} // namespace ibx::mlx5_model
