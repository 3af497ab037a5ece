#pragma once

#include <unordered_map>

#include "memory/buffer.h"
#include "memory/gpu/registrations.h"
#include "memory/loan.h"
#include "memory/target.h"
#include "support/auth_key.h"
#include "support/pool.h"

// What fi_mr_reg makes, and the checks of a peer's keys and ranges against it.
namespace ibx {

struct Counter;

struct KeyMode {
    bool provider_keys = false;
    bool virtual_addresses = false;
    bool pinned = false;    // the application keeps a region's pages in place, so they can be registered once
    bool one_sided = false; // the adapter alone may serve RMA: nothing here counts it or translates it
    AuthKey domain_key;     // of every region that has none of its own
    bool has_gpus = false;  // FI_HMEM
    bool gpus_need_descriptors = false; // FI_MR_HMEM: a buffer that has none is on the host
};

enum class Place : uint8_t {
    host,
    anywhere, // its pages may change, so the driver is asked about each access
    gpu,
    dmabuf, // of a device that only adapters can reach
};

struct Region : Pooled {
    std::byte* start;
    size_t size;
    uint64_t base;   // the address by which peers name `start`
    uint64_t rights; // libfabric's access flags
    uint64_t key;
    AuthKey auth_key; // if there is one, only endpoints that have it serve the region
    // One for each device that needs them, or none. Without a good one, transfers use the cache, or frames.
    std::vector<Registration> registrations;
    Access registered_access;
    std::vector<Counter*> write_counters;
    std::unique_ptr<Loan> loan; // once a peer has asked for one
    uint64_t asked_in_vain;     // for a loan
    std::atomic<bool> was_lent;
    std::atomic<bool> is_known; // a peer has asked what its key stands for
    std::atomic<bool> was_read_whole;
    uint64_t serial; // tells it from other regions that have had its key
    Place place;
    uint32_t holders;   // on a GPU, several fi_mr_reg calls may give the same region
    uint64_t buffer_id; // of its allocation on a GPU

    bool is_of_device() const { return place >= Place::gpu; }
    void* descriptor() const { return reinterpret_cast<void*>(uint64_t{generation} << 32 | index); }
};

// A domain's memory regions: the one authority on what a key allows. Workers read them with no lock, so they
// may be changed only while all workers are stopped. Only their loans have a lock of their own.
class Regions {
public:
    // A provider key is this bit, 11 bits of generation, 20 bits of slot, and the first device's remote key.
    static constexpr uint64_t kHasAdapterKey = uint64_t{1} << 63;
    static constexpr size_t kMostRegions = (1 << 20) - 1;

    // `loan_limit` is the most bytes that lend() pins. Without one, it keeps to the process's allowance.
    Regions(KeyMode mode, std::optional<size_t> loan_limit) : mode_(mode), loan_limit_(loan_limit) {}
    // Before the first region, for each device that needs registration.
    void add_device(RegistrationCache& cache) { caches_.push_back(&cache); }
    // Right after that. Only the first such device is used for GPU memory. Throws Failure.
    void add_gpu_direct(gpu::Direct& direct);
    gpu::Registrations* gpu_registrations() const { return gpu_registrations_.get(); } // or null

    const KeyMode& mode() const { return mode_; }

    // Throws Failure.
    Region& add(void* start, size_t size, uint64_t rights, uint64_t requested_key,
                const AuthKey& auth_key = {}, const gpu::Range* on_gpu = nullptr);
    void remove(Region& region);

    // Null for memory that needs only a descriptor, and any will do that names no region. Throws Failure.
    Region* add_on_gpu(const gpu::Range& range, uint64_t rights, uint64_t requested_key,
                       const AuthKey& auth_key);
    // Undoes that call, and says whether the region is now to be closed.
    bool let_go(Region& region) noexcept;
    // Gives the region to no further caller.
    void stop_sharing(const Region& region) noexcept;
    // Frees key 0 for a host region, if such a call has taken it. No peer's request may be using it.
    void move_off_key_0();

    Region* find(uint64_t key) const;
    // The region that a part's descriptor names, if it covers the part.
    const Region* named_by(const Buffer::Part& part) const;
    // The same, if it was registered as a device's memory.
    const Region* device_region_of(const Buffer::Part& part) const;
    bool is_descriptor(const void* word) const { return find_by_descriptor(word); }
    bool has_adapter_key(const Region& region) const {
        return mode_.provider_keys && (region.key & kHasAdapterKey);
    }

    // Marks the parts of an application's buffer that lie on a GPU. It needs KeyMode::has_gpus.
    void locate(Buffer& buffer) const noexcept;

    // Checks a request that came to an endpoint with `auth_key`, and gives the memory that it names.
    Verdict resolve(std::span<const Target> targets, uint64_t rights, const AuthKey& auth_key,
                    Buffer& memory) const;

    // The keys of one device for a part, if the part's descriptor names a registration that covers it.
    std::optional<AdapterKeys> keys_for(const Buffer::Part& part, Access access,
                                        const RegistrationCache& device) const;

    // How the adapters of a device's peers may reach the region, if they may. Any worker may call it.
    std::optional<Loan::Terms> lend(Region& region, const RegistrationCache& device) const noexcept;
    void end_loan(Region& region) noexcept;
    bool has_lent() const { return has_lent_; }

private:
    using Likeness = std::tuple<const std::byte*, size_t, uint64_t>; // start, size and id

    Place place_of(const gpu::Range* on_gpu) const;
    static void mark_if_on_gpu(Buffer& buffer, const Buffer::Part& part, const Region* region) noexcept;
    void pin(Region& region, const gpu::Range* on_gpu) const;
    bool is_per_message(uint64_t rights, uint64_t requested_key, const AuthKey& auth_key) const;
    uint64_t spare_key();
    Region* find_by_descriptor(const void* descriptor) const {
        const auto word = reinterpret_cast<uint64_t>(descriptor);
        return pool_.find(static_cast<uint32_t>(word), word >> 32);
    }

    KeyMode mode_;
    std::vector<RegistrationCache*> caches_;
    std::unique_ptr<gpu::Registrations> gpu_registrations_; // it outlives the regions
    Pool<Region> pool_;
    std::unordered_map<uint64_t, Region*> by_key_;
    uint64_t last_serial_ = 0;

    std::map<Likeness, Region*> shared_;
    size_t count_on_gpus_ = 0;
    uint64_t last_spare_key_ = UINT64_MAX;
    bool has_warned_ = false;

    const std::optional<size_t> loan_limit_;
    mutable std::mutex lending_;
    mutable size_t lent_bytes_ = 0;
    mutable std::atomic<bool> has_lent_ = false;
};

} // namespace ibx
