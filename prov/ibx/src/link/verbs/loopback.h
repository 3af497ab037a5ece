#pragma once

#include "link/verbs/adapter.h"

namespace ibx::verbs {

// An RC queue pair that is connected to itself, by which the adapter copies between the host and registered
// memory that the CPU cannot touch. iWARP has none. One thread at a time may use it. All of it throws
// Failure, after which it is of no more use.
class Loopback {
public:
    Loopback(std::shared_ptr<Adapter> adapter, const Settings& settings);

    // `key` is the adapter's local key for the far side. Each returns when the copy has ended.
    void load(std::span<std::byte> to, const std::byte* from, uint32_t key);
    void store(std::byte* to, Bytes from, uint32_t key);

    // On the bus a read cannot pass earlier writes, so afterwards the memory's device has all of them.
    void flush(const std::byte* address, uint32_t key);

    const Adapter& adapter() const { return *adapter_; }

private:
    void connect(const Settings& settings);
    void run(ibv_wr_opcode opcode, const std::byte* memory, size_t size, uint32_t key);

    const std::shared_ptr<Adapter> adapter_;
    Mapping buffer_;
    Registration registration_;
    Handle<ibv_cq, ibv_destroy_cq> cq_;
    Handle<ibv_qp, ibv_destroy_qp> qp_;
};

} // namespace ibx::verbs
