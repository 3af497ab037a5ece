#pragma once

#include <set>

#include "link/rails/adapters.h"
#include "link/verbs/loopback.h"
#include "memory/gpu/direct.h"

namespace ibx::rails {

// GPUDirect RDMA on the rails of one device.
class GpuRails final : public gpu::Direct {
public:
    GpuRails(std::shared_ptr<Adapters> adapters, Settings settings)
        : adapters_(std::move(adapters)), settings_(std::move(settings)) {}

    Registration pin(const gpu::Range& range, Access access) noexcept override;
    void load(std::span<std::byte> to, const std::byte* from, uint32_t key) override;
    void store(std::byte* to, Bytes from, uint32_t key) override;
    void flush(const std::byte* address, uint32_t key) override;

private:
    enum class Until { one_succeeds, all_have_tried };
    struct OnRail {
        std::optional<verbs::Loopback> loopback;
        std::set<int> reached_gpus;
    };

    Registration pin_on(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter, const gpu::Range& range,
                        Access access);
    void prove_reach(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter, const gpu::Range& range,
                     uint32_t key);
    void use_loopback(size_t rail, const std::shared_ptr<verbs::Adapter>& adapter, auto use);
    void on_rails(uint32_t key, Until until, auto use);

    const std::shared_ptr<Adapters> adapters_;
    const Settings settings_;
    std::mutex mutex_; // comes before the locks of the caches
    std::array<OnRail, kMostRails> rails_;
};

} // namespace ibx::rails
