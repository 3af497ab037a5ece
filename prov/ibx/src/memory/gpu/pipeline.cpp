#include "memory/gpu/pipeline.h"

#include <cstring>

#include "memory/gpu/cuda.h"

namespace ibx::gpu {
namespace {

class PinnedPipeline final : public Pipeline {
public:
    explicit PinnedPipeline(cuda::Resources& resources)
        : resources_(resources), pinned_(resources.take_pinned()) {
        current_.host = pinned_;
        other_.host = pinned_ ? pinned_ + kHalfBytes : nullptr;
    }

    ~PinnedPipeline() override {
        if (current_.is_busy || other_.is_busy) resources_.await(resources_.awaited);
        for (const Half* half : {&current_, &other_}) {
            if (half->event) resources_.give_back(half->event);
        }
        if (pinned_) resources_.give_back(pinned_);
    }

    bool has_memory() const { return pinned_; }

    std::span<const std::byte> load(std::span<const std::byte> rest) override {
        resources_.require_alive();
        if (!current_.holds(rest.data())) {
            const cuda::Current context(resources_.context);
            std::swap(current_, other_);
            if (!current_.holds(rest.data())) fetch(current_, rest);
            if (rest.size() > current_.size) fetch(other_, rest.subspan(current_.size));
            await(current_);
        }
        return std::span(current_.host, current_.size).subspan(rest.data() - current_.gpu);
    }

    void store(std::span<std::byte> rest, std::span<const std::byte> bytes) override {
        resources_.require_alive();
        while (!bytes.empty()) {
            if (current_.size == 0) current_.gpu = rest.data();
            const size_t piece = std::min(bytes.size(), kHalfBytes - current_.size);
            std::memcpy(current_.host + current_.size, bytes.data(), piece);
            current_.size += piece;
            bytes = bytes.subspan(piece);
            rest = rest.subspan(piece);
            if (current_.size < kHalfBytes && !rest.empty()) return;

            const cuda::Current context(resources_.context);
            start(current_, current_.gpu, current_.host);
            std::swap(current_, other_);
            await(current_);
            current_.size = 0;
            if (rest.empty()) await(other_);
        }
    }

private:
    static constexpr size_t kHalfBytes = cuda::Resources::kPinnedBytes / 2;

    struct Half {
        bool holds(const std::byte* address) const { return size > 0 && size_t(address - gpu) < size; }

        std::byte* host = nullptr;
        const std::byte* gpu = nullptr; // what it stands for
        size_t size = 0;
        cuda::Event event = nullptr;
        bool is_busy = false;
    };

    void fetch(Half& half, std::span<const std::byte> rest) {
        half.gpu = rest.data();
        half.size = std::min(rest.size(), kHalfBytes);
        start(half, half.host, half.gpu);
    }

    void start(Half& half, const void* to, const void* from) {
        if (!half.event) half.event = resources_.take_event();
        cuda::driver().copy(cuda::pointer_to(to), cuda::pointer_to(from), half.size, resources_.awaited);
        half.is_busy = true;
        cuda::driver().record_event(half.event, resources_.awaited);
    }

    static void await(Half& half) {
        if (half.is_busy) cuda::driver().await_event(half.event);
        half.is_busy = false;
    }

    cuda::Resources& resources_;
    std::byte* const pinned_;
    Half current_, other_;
};

} // namespace

std::unique_ptr<Pipeline> Pipeline::open(const Allocation& allocation) {
    auto pipeline = std::make_unique<PinnedPipeline>(cuda::Resources::of(allocation));
    if (!pipeline->has_memory()) return nullptr;
    return pipeline;
}

} // namespace ibx::gpu
