#include "link/rails/adapters.h"

#include "link/port_choice.h"
#include "link/rails/rail_choice.h"
#include "link/verbs/ports.h"
#include "memory/memlock.h"
#include "memory/topology.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/threads/cancellation.h"

namespace ibx::rails {
namespace {

constexpr Duration kPauseAfterRefusal = std::chrono::seconds(5);

} // namespace

Adapters::Adapters(const Port& home, const Settings& settings)
    : settings_(settings),
      ports_{home},
      cache_(*this, {locate_adapter(home.device, home.interface), settings}, settings) {
    native_ = open(0).get();
    const bool has_others = native_->attributes().phys_port_cnt > 1 || verbs::AdapterList().all().size() > 1;
    // A name locates its process on one port only, so without rdma_cm there is one rail.
    if (has_others && home.uses_rdma_cm && settings.rails != 1U)
        ports_ = choose_rails(home, select_ports(verbs::find_ports(settings), settings.devices), settings);
}

std::shared_ptr<verbs::Adapter> Adapters::open(size_t rail) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<verbs::Adapter>& adapter = adapters_.at(rail);
    if (adapter) return adapter;
    adapter = std::make_shared<verbs::Adapter>(ports_[rail], settings_);
    adapter->cache().evict_also_from(cache_);
    return adapter;
}

std::shared_ptr<verbs::Adapter> Adapters::if_open(size_t rail) {
    const std::lock_guard lock(mutex_);
    return adapters_.at(rail);
}

void Adapters::forget(const verbs::Adapter& adapter) noexcept {
    const std::lock_guard lock(mutex_);
    for (size_t rail = 0; rail < ports_.size(); ++rail) {
        if (adapters_[rail].get() != &adapter) continue;
        for (const auto& [key, range] : by_local_key_) range->on_rail[rail] = {};
        if (native_ == &adapter) native_ = nullptr;
        adapters_[rail].reset();
    }
}

bool Adapters::is_native(const verbs::Adapter& adapter) {
    const std::lock_guard lock(mutex_);
    return native_ == &adapter;
}

Adapters::Translation Adapters::translate(Side side, uint32_t key, verbs::Adapter& adapter) noexcept {
    Registration made; // without the lock, so the range may have gone since
    std::optional<uint32_t> made_for;
    for (bool may_evict = true;;) {
        std::unique_lock lock(mutex_);
        const auto& ranges = side == Side::local ? by_local_key_ : by_remote_key_;
        const auto found = ranges.find(key);
        if (found == ranges.end()) return {KeyStatus::unknown};
        const size_t rail =
            std::ranges::find(adapters_, &adapter, &std::shared_ptr<verbs::Adapter>::get) - adapters_.begin();
        if (rail == adapters_.size()) return {KeyStatus::no_room};

        Range& range = *found->second;
        Registration& registration = range.on_rail[rail];
        if (!registration && !range.is_on_demand) return {KeyStatus::no_room};
        if (!registration && made_for != range.keys.serial) {
            if (range.refused_by == &adapter && now() < range.refused_until) return {KeyStatus::no_room};
            const Range wanted{range.start, range.size, range.access, range.iova};
            made_for = range.keys.serial;
            lock.unlock();
            const Uncancellable uncancellable;
            made = {adapter, wanted.start, wanted.size, wanted.access, wanted.iova};
            continue;
        }
        if (!registration) registration = std::exchange(made, {});
        made_for.reset();
        if (registration)
            return {KeyStatus::ok,
                    side == Side::local ? registration.keys().local : registration.keys().remote};
        if (!is_shortage(registration.error()) || !may_evict) {
            if (is_shortage(registration.error()) && !std::exchange(warned_, true))
                warn_of_pin_failure("doing without a further rail for some memory", registration.error(),
                                    range.size);
            range.refused_by = &adapter;
            range.refused_until = now() + kPauseAfterRefusal;
            return {KeyStatus::no_room};
        }
        const size_t size = range.size;
        lock.unlock(); // evicting unpins
        may_evict = cache_.evict(size);
    }
}

bool Adapters::grants(const Fragment& remote, Access access) noexcept {
    const std::lock_guard lock(mutex_);
    const auto found = by_remote_key_.find(remote.key);
    if (found == by_remote_key_.end()) return false;
    const Range& range = *found->second;
    const uint64_t offset = remote.address - range.iova; // wraps if it is below
    return allows(range.access, access) && offset <= range.size && remote.length <= range.size - offset;
}

uint32_t Adapters::unused_key() const {
    for (;;) {
        const auto key = uint32_t(random_bits());
        if (!by_local_key_.contains(key) && !by_remote_key_.contains(key)) return key;
    }
}

// With the first port gone, keys are only names, and every port registers on demand. Registering and
// deregistering can take seconds, so they happen without the lock, which revoking a loan needs.
Registrar::Pin Adapters::pin(void* start, size_t size, Access access, uint64_t iova) noexcept {
    std::shared_ptr<verbs::Adapter> first;
    std::unique_lock lock(mutex_);
    std::unique_ptr<Range> range(new (std::nothrow) Range{start, size, access, iova});
    if (!range) return {.error = ENOMEM};
    if (native_) {
        first = adapters_[0];
        lock.unlock();
        Registration registration(*first, start, size, access, iova);
        lock.lock();
        if (native_ && !registration) return {.error = registration.error()};
        if (native_) range->on_rail[0] = std::move(registration);
    }
    return name_and_keep(std::move(range));
}

Registration Adapters::pin_on_all(void* start, size_t size, Access access, const PinOnRail& pin_on) noexcept {
    std::array<std::shared_ptr<verbs::Adapter>, kMostRails> used;
    std::unique_ptr<Range> range(new (std::nothrow)
                                     Range{start, size, access, reinterpret_cast<uintptr_t>(start)});
    if (!range) return {*this, Pin{.error = ENOMEM}};
    range->is_on_demand = false;
    for (size_t rail = 0; rail < ports_.size(); ++rail) {
        try {
            used[rail] = open(rail);
            range->on_rail[rail] = pin_on(rail, used[rail]);
        } catch (const std::exception& caught) {
            log::info("GPU memory does without ", ports_[rail].device, ": ", caught.what());
        }
        if (rail == 0 && !range->on_rail[0] && used[0] && is_native(*used[0])) break;
    }
    const std::lock_guard lock(mutex_);
    const int error = range->on_rail[0].error() ? range->on_rail[0].error() : EIO;
    for (size_t rail = 0; rail < ports_.size(); ++rail) {
        if (adapters_[rail] != used[rail]) range->on_rail[rail] = {}; // it has gone meanwhile
    }
    const auto is_made = [](const Registration& registration) { return bool(registration); };
    if (native_ ? !range->on_rail[0] : std::ranges::none_of(range->on_rail, is_made))
        return {*this, Pin{.error = error}};
    return {*this, name_and_keep(std::move(range))};
}

// With the lock.
Registrar::Pin Adapters::name_and_keep(std::unique_ptr<Range> range) noexcept {
    const Access access = range->access;
    if (native_) {
        range->keys = range->on_rail[0].keys();
    } else {
        range->keys.local = range->keys.remote = unused_key();
    }
    range->keys.serial = ++last_serial_;
    const AdapterKeys keys = range->keys;
    try {
        by_local_key_[keys.local] = range.get();
        if (allows(access, Access::remote_read) || allows(access, Access::remote_write))
            by_remote_key_[keys.remote] = range.get();
    } catch (const std::bad_alloc&) {
        by_local_key_.erase(keys.local);
        return {.error = ENOMEM};
    }
    return {range.release(), keys};
}

void Adapters::unpin(void* handle) noexcept {
    std::unique_lock lock(mutex_);
    const auto adapters = adapters_; // forget() cannot find this range any more, so these must outlive it
    const std::unique_ptr<Range> range(static_cast<Range*>(handle));
    by_local_key_.erase(range->keys.local);
    by_remote_key_.erase(range->keys.remote);
    lock.unlock();
}

} // namespace ibx::rails
