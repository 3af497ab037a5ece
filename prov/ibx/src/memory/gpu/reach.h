#pragma once

#include <rdma/fi_endpoint.h>

#include "memory/gpu/ipc.h"
#include "memory/gpu/pipeline.h"
#include "memory/regions.h"

namespace ibx::gpu {

// An endpoint's options.
struct Policy {
    int p2p = FI_HMEM_P2P_ENABLED;
    bool may_call_driver = true;
};

struct Counts {
    uint64_t staged_bytes;   // between the GPU and the host
    uint64_t loopback_bytes; // those of them that an adapter moved in the driver's place
    uint64_t ipc_bytes;
    uint64_t rdma_bytes;
};

// How one endpoint reaches the parts of buffers that lie on a GPU: by the driver, or by an adapter where its
// policy or the memory rules that out. Calls that are not noexcept throw Failure.
class Reach {
public:
    explicit Reach(const Regions& regions) : regions_(regions) {}

    // These return when the copy has ended, and take any buffer.
    void load(const Buffer& from, std::byte* to);
    void store(const Buffer& to, const std::byte* from);

    // For the first part of a buffer that passes through frames. Null if it must be copied piece by piece.
    std::unique_ptr<Pipeline> open_pipeline(const Buffer& buffer);

    // For a peer on this host, and from one. Each gives nothing where the data must be staged.
    std::optional<Export> share(const Buffer& source) noexcept;
    std::unique_ptr<Copy> start_copy(const Buffer& sink, const Export& source, size_t size);

    // A device's keys for a part, from the region that it names, or else under a lease.
    std::optional<AdapterKeys> keys_for(const Buffer::Part& part, Access access,
                                        const RegistrationCache& device,
                                        RegistrationCache::Lease& lease) noexcept;

    // Lets the GPU see what adapters have written to a part under that local key, or to a region.
    void flush(const Buffer::Part& part, uint32_t key);
    void flush(const Region& region);

    // Whether peers' adapters may use its regions with no help from this side.
    bool admits_adapters() const {
        return policy.p2p != FI_HMEM_P2P_DISABLED || !regions_.gpu_registrations();
    }

    Policy policy;
    Counts counts{};

private:
    bool is_for_driver(const Buffer::Part& part) const;
    bool is_for_ipc(const Buffer& buffer) const;
    bool copies_by_driver(const Buffer::Part& part) const;
    const Region* live_region_of(const Buffer::Part& part) const;
    uint32_t ready_for_adapter(const Buffer::Part& part, Access access, RegistrationCache::Lease& lease);
    Allocation ready_for_driver(const Buffer::Part& part);
    void await_peers_writes(const Buffer::Part& part);

    const Regions& regions_;
};

} // namespace ibx::gpu
