#include "link/verbs/receive_queue.h"

#include <algorithm>

#include "memory/memlock.h"
#include "support/failure.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kUsualSharedBuffers = 160; // a window, and a batch that waits to be reposted
constexpr unsigned kMostSharedBuffers = 4095;
constexpr unsigned kLowestSrqLimit = 8;
constexpr unsigned kGrowthFactor = 6;   // each step can cost the senders an RNR delay, and two reach the most
constexpr unsigned kPostedAtOnce = 256; // about one of the pool's registrations

// Half of the memlock limit is left for the application's buffers.
unsigned most_shared_buffers(const Adapter& adapter, const Cq& cq) {
    const size_t affordable =
        std::max<size_t>(memlock_limit().value_or(SIZE_MAX) / 2 / kBufferSize, Srq::kFewestBuffers);
    return std::min<size_t>(
        {kMostSharedBuffers, affordable, cq.receive_room(), size_t(adapter.attributes().max_srq_wr)});
}

} // namespace

Srq::Srq(const Adapter& adapter, Cq& cq, BufferPool& pool)
    : pool_(pool),
      post_(cq.path().calls().post_shared),
      most_(most_shared_buffers(adapter, cq)),
      buffers_(new ReceiveBuffer[most_]) {
    srq_ = cq.path().create_srq(most_, cq.shared());
    cq.hold_for_receives(most_);
    // Under a low memlock limit, the process's other domains must be able to start too.
    add_buffers(std::clamp(most_ / 8, kFewestBuffers, kUsualSharedBuffers));
    repost();
}

// Senders may be waiting, so new buffers do not wait for a poll as spent ones must. Any that the adapter
// refuses join those.
void Srq::add_buffers(size_t wanted) noexcept {
    wanted = std::min<size_t>(wanted, most_);
    while (size_ < wanted) {
        ReceiveChain fresh;
        for (PoolBuffer* buffer; size_ < wanted && fresh.size() < kPostedAtOnce && (buffer = pool_.take());) {
            buffers_[size_].adopt(*buffer);
            fresh.push(buffers_[size_++]);
        }
        const bool pool_has_more = fresh.size() == kPostedAtOnce;
        fresh.post(post_, get());
        while (fresh.size() > 0) spent_.push(fresh.pop());
        repost_batch_ = std::clamp(size_ / 5, kShortestRepost, kLongestRepost);
        if (!pool_has_more) return;
    }
}

void Srq::grow(size_t peers, unsigned window) noexcept {
    add_buffers(std::min<size_t>(size_t{size_} * kGrowthFactor, enough_for(peers * window)));
    limit_armed_ = false;
}

// The limit is as high as it can be while one peer alone stays well clear of it.
void Srq::arm_limit(size_t peers, unsigned window) noexcept {
    if (limit_armed_ || size_ >= std::min<size_t>(most_, enough_for(peers * window))) return;
    const unsigned spare = size_ - std::min<size_t>(size_, enough_for(window));
    ibv_srq_attr level{.srq_limit = std::max(spare / 2, kLowestSrqLimit)};
    limit_armed_ = ibv_modify_srq(get(), &level, IBV_SRQ_LIMIT) == 0;
}

PrivateReceives::~PrivateReceives() {
    for (const ReceiveBuffer& buffer : std::span(buffers_.get(), size_)) pool_.give(buffer.memory);
    cq_.release_from_receives(cq_entries_held_);
}

void PrivateReceives::post_all(ibv_qp* queue, unsigned count) {
    cq_.hold_for_receives(count);
    cq_entries_held_ = count;
    buffers_ = std::make_unique<ReceiveBuffer[]>(count);
    for (; size_ < count; ++size_) {
        PoolBuffer* buffer = pool_.take();
        if (!buffer) {
            fail(FI_ENOMEM, "no room to register ", count * kBufferSize / 1024,
                 " KiB of receive buffers for another peer within the memlock limit; ",
                 "lower FI_IBX_CREDITS, or ", kMemlockRemedy);
        }
        buffers_[size_].adopt(*buffer);
        spent_.push(buffers_[size_]);
    }
    if (!repost(queue)) fail(FI_EIO, "the adapter refused a receive buffer");
}

} // namespace ibx::verbs
