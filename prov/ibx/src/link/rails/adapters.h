#pragma once

#include <atomic>
#include <unordered_map>

#include "link/rails/wire.h"
#include "link/verbs/adapter.h"

// The adapter ports of one device, and the registrations of the application's memory on them. Any thread may
// use it.
//
// The layers above know one pair of keys for each registration. Those are *native* to the first port, which
// makes them. Another port registers the same range when a transfer first needs it there, and all are revoked
// together.
namespace ibx::rails {

class Adapters final : public Registrar {
public:
    // Opens `home`. Throws Failure.
    Adapters(const Port& home, const Settings& settings);

    const std::vector<Port>& ports() const { return ports_; }
    RegistrationCache& cache() { return cache_; }

    // Opens the port if need be. Throws Failure.
    std::shared_ptr<verbs::Adapter> open(size_t rail);
    std::shared_ptr<verbs::Adapter> if_open(size_t rail);
    // The adapter has gone, with all its keys. If it comes back, open() gives a new one.
    void forget(const verbs::Adapter& adapter) noexcept;
    bool is_native(const verbs::Adapter& adapter);

    struct Translation {
        KeyStatus status;
        uint32_t key = 0;
    };
    enum class Side { local, remote };
    // What stands for a key on another adapter.
    Translation translate(Side side, uint32_t key, verbs::Adapter& adapter) noexcept;
    // Whether a live registration gives peers that access to the whole range.
    bool grants(const Fragment& remote, Access access) noexcept;

    Pin pin(void* start, size_t size, Access access, uint64_t iova) noexcept override;
    void unpin(void* handle) noexcept override;

    // For memory that a port cannot register later by its address. `pin_on` may throw Failure.
    using PinOnRail = std::function<Registration(size_t rail, const std::shared_ptr<verbs::Adapter>&)>;
    Registration pin_on_all(void* start, size_t size, Access access, const PinOnRail& pin_on) noexcept;

    std::atomic<size_t> quotas = 0; // that share its queue pairs, one for each link

private:
    struct Range {
        void* start;
        size_t size;
        Access access;
        uint64_t iova;
        AdapterKeys keys;
        std::array<Registration, kMostRails> on_rail;
        const verbs::Adapter* refused_by = nullptr; // which is not asked again for every piece
        TimePoint refused_until{};
        bool is_on_demand = true;
    };

    uint32_t unused_key() const;
    Pin name_and_keep(std::unique_ptr<Range> range) noexcept;

    const Settings settings_;
    std::mutex mutex_; // comes after the locks of the caches
    std::array<std::shared_ptr<verbs::Adapter>, kMostRails> adapters_;
    std::vector<Port> ports_;
    const verbs::Adapter* native_ = nullptr;
    std::unordered_map<uint32_t, Range*> by_local_key_;
    std::unordered_map<uint32_t, Range*> by_remote_key_;
    uint32_t last_serial_ = 0;
    bool warned_ = false;
    RegistrationCache cache_;
};

} // namespace ibx::rails
