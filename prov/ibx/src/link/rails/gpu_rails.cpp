#include "link/rails/gpu_rails.h"

#include "support/failure.h"
#include "support/log.h"
#include "support/threads/cancellation.h"

namespace ibx::rails {

// A queue pair that has failed is made anew for its next use.
void GpuRails::use_loopback(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter, auto use) {
    std::optional<verbs::Loopback>& loopback = rails_[rail].loopback;
    if (!loopback || &loopback->adapter() != adapter.get()) loopback.emplace(adapter, settings_);
    try {
        use(*loopback);
    } catch (const Failure&) {
        loopback.reset();
        throw;
    }
}

// Fails only if no rail that has the registration succeeds.
void GpuRails::on_rails(uint32_t key, Until until, auto use) {
    const Uncancellable uncancellable;
    const std::lock_guard lock(mutex_);
    std::optional<Failure> failure;
    bool has_succeeded = false;
    for (size_t rail = 0; rail < adapters_->ports().size(); ++rail) {
        const std::shared_ptr<verbs::Adapter> adapter = adapters_->if_open(rail);
        if (!adapter) continue;
        const Adapters::Translation own = adapters_->translate(Adapters::Side::local, key, *adapter);
        if (own.status != KeyStatus::ok) continue;
        try {
            use_loopback(rail, adapter, [&](verbs::Loopback& loopback) { use(loopback, own.key); });
            if (until == Until::one_succeeds) return;
            has_succeeded = true;
        } catch (const Failure& met) {
            failure = met;
        }
    }
    if (!has_succeeded)
        fail(FI_EIO, failure ? failure->what() : "the adapters that had the GPU memory registered have gone");
}

void GpuRails::load(std::span<std::byte> to, const std::byte* from, uint32_t key) {
    on_rails(key, Until::one_succeeds,
             [&](verbs::Loopback& loopback, uint32_t own_key) { loopback.load(to, from, own_key); });
}

void GpuRails::store(std::byte* to, Bytes from, uint32_t key) {
    on_rails(key, Until::one_succeeds,
             [&](verbs::Loopback& loopback, uint32_t own_key) { loopback.store(to, from, own_key); });
}

void GpuRails::flush(const std::byte* address, uint32_t key) {
    on_rails(key, Until::all_have_tried,
             [&](verbs::Loopback& loopback, uint32_t own_key) { loopback.flush(address, own_key); });
}

Registration GpuRails::pin(const gpu::Range& range, Access access) noexcept {
    const Uncancellable uncancellable;
    const std::lock_guard lock(mutex_);
    return adapters_->pin_on_all(range.start, range.size, access, [&](size_t rail, const auto& adapter) {
        return pin_on(rail, adapter, range, access);
    });
}

Registration GpuRails::pin_on(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter,
                              const gpu::Range& range, Access access) {
    Registration registration;
    if (range.dmabuf >= 0)
        registration = adapter->pin_dmabuf(range.dmabuf, range.offset, range.start, range.size, access);
    if (!registration && range.allocation) registration = {*adapter, range.start, range.size, access};
    if (registration) prove_reach(rail, adapter, range, registration.keys().local);
    return registration;
}

// A registration can succeed where the bus then drops or misroutes the adapter's requests. So the first on
// each GPU is read both ways. The application may be writing it, so there are several tries.
void GpuRails::prove_reach(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter,
                           const gpu::Range& range, uint32_t key) {
    std::set<int>& reached = rails_[rail].reached_gpus;
    if (range.allocation && reached.contains(range.allocation->gpu)) return;
    std::array<std::byte, 64> by_adapter{}, by_driver{};
    const size_t size = std::min(range.size, by_adapter.size());
    for (int tries_left = 3; tries_left > 0; --tries_left) {
        use_loopback(rail, adapter, [&](verbs::Loopback& loopback) {
            loopback.load({by_adapter.data(), size}, range.start, key);
        });
        if (!range.allocation) return;
        if (range.may_use_streams) gpu::copy(by_driver.data(), range.start, size, *range.allocation);
        if (!range.may_use_streams || by_adapter == by_driver)
            return void(reached.insert(range.allocation->gpu));
    }
    fail(FI_EIO, domain_name(adapter->port()),
         " reads wrong bytes from GPU memory; turn off ACS and the IOMMU between them");
}

} // namespace ibx::rails
