#include "link/verbs/receive_queue.h"

#include <algorithm>

#include "memory/memlock.h"
#include "support/failure.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kUsualSharedBuffers = 144; // a window, and a batch that waits to be reposted
constexpr unsigned kMostSharedBuffers = 4095;
constexpr unsigned kLowLevel = 8;

// Half of the memlock limit is left for the application's buffers.
unsigned most_shared_buffers(const Adapter& adapter, const Cq& completions) {
    const size_t affordable =
        std::max<size_t>(memlock_limit().value_or(SIZE_MAX) / 2 / kBufferSize, Srq::kFewestBuffers);
    return std::min<size_t>({kMostSharedBuffers, affordable, completions.receive_room(),
                             size_t(adapter.attributes().max_srq_wr)});
}

} // namespace

Srq::Srq(const Adapter& adapter, Cq& completions, BufferPool& pool)
    : pool_(pool), most_(most_shared_buffers(adapter, completions)), buffers_(new ReceiveBuffer[most_]) {
    ibv_srq_init_attr shape{.attr = {.max_wr = most_, .max_sge = 1}};
    queue_.reset(ibv_create_srq(adapter.domain(), &shape));
    if (!queue_) fail_to_create("a shared receive queue");
    completions.hold_for_receives(most_);
    // Under a low memlock limit, the process's other domains must be able to start too.
    add_buffers(std::clamp(most_ / 8, kFewestBuffers, kUsualSharedBuffers));
    repost();
    watch_level();
}

void Srq::add_buffers(size_t wanted) noexcept {
    for (; size_ < std::min<size_t>(wanted, most_); ++size_) {
        PoolBuffer* buffer = pool_.take();
        if (!buffer) return;
        buffers_[size_].adopt(*buffer);
        spent_.push(buffers_[size_]);
    }
}

void Srq::grow(size_t credits) noexcept {
    add_buffers(std::min<size_t>(size_ + size_ / 2, credits + kRepostBatch + Cq::kBatch));
    watching_ = false;
}

void Srq::watch_level() noexcept {
    if (watching_ || size_ == most_) return;
    ibv_srq_attr level{.srq_limit = kLowLevel};
    watching_ = ibv_modify_srq(get(), &level, IBV_SRQ_LIMIT) == 0;
}

PrivateReceives::PrivateReceives(Cq& completions, BufferPool& pool)
    : completions_(completions), pool_(pool) {}

PrivateReceives::~PrivateReceives() {
    for (const ReceiveBuffer& buffer : std::span(buffers_.get(), size_)) pool_.give(buffer.memory);
    completions_.release_from_receives(completions_held_);
}

void PrivateReceives::stock(ibv_qp* queue, unsigned count) {
    completions_.hold_for_receives(count);
    completions_held_ = count;
    buffers_ = std::make_unique<ReceiveBuffer[]>(count);
    for (; size_ < count; ++size_) {
        PoolBuffer* buffer = pool_.take();
        if (!buffer) {
            fail(FI_ENOMEM, "no room to register ", count * kBufferSize / 1024,
                 " KiB of receive buffers for another peer within the memlock limit; lower FI_IBX_CREDITS, "
                 "or ",
                 kMemlockRemedy);
        }
        buffers_[size_].adopt(*buffer);
        spent_.push(buffers_[size_]);
    }
    if (!repost(queue)) fail(FI_EIO, "the adapter refused a receive buffer");
}

bool PrivateReceives::repost_one(ibv_qp* queue, ReceiveBuffer& buffer) noexcept {
    ReceiveChain one;
    one.push(buffer);
    return one.post(queue);
}

} // namespace ibx::verbs
