#pragma once

#include <unordered_map>

#include "memory/buffer.h"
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

    const KeyMode& mode() const { return mode_; }

    // Throws Failure.
    Region& add(void* start, size_t size, uint64_t rights, uint64_t requested_key,
                const AuthKey& auth_key = {});
    void remove(Region& region);

    Region* find(uint64_t key) const;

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
    void pin(Region& region) const;

    KeyMode mode_;
    std::vector<RegistrationCache*> caches_;
    Pool<Region> pool_;
    std::unordered_map<uint64_t, Region*> by_key_;
    uint64_t last_serial_ = 0;

    const std::optional<size_t> loan_limit_;
    mutable std::mutex lending_;
    mutable size_t lent_bytes_ = 0;
    mutable std::atomic<bool> has_lent_ = false;
};

} // namespace ibx
