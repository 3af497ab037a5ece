#pragma once

#include "link/link.h"
#include "memory/gpu/ipc.h"

namespace ibx {

// The transfers that a GPU makes for a connection within this host. See Connection::watch_gpu_copy().
class GpuCopies {
public:
    static constexpr size_t kMostPerPoll = 16;

    GpuCopies() = default;
    GpuCopies(const GpuCopies&) = delete;
    ~GpuCopies() { abandon(); }

    void add(Transfer& transfer, gpu::Copy& copy) {
        transfer.link_state[0] = reinterpret_cast<uintptr_t>(&copy);
        queue_.push_back(transfer);
    }
    bool busy() const { return !queue_.empty(); }

    // Calls `report` with each of the oldest transfers whose copy has ended.
    void take_ended(auto report) {
        for (size_t left = kMostPerPoll; left > 0 && busy(); --left) {
            if (!reinterpret_cast<gpu::Copy*>(queue_.front().link_state[0])->has_ended()) return;
            Transfer& transfer = queue_.pop_front();
            transfer.error = 0;
            report(transfer);
        }
    }

    void abandon() {
        while (busy()) queue_.pop_front();
    }

private:
    List<Transfer, Transfer> queue_;
};

} // namespace ibx
