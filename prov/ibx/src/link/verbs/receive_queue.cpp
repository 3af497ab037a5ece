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
unsigned most_shared_buffers(const Adapter& adapter, const CompletionQueue& completions) {
    const size_t affordable = std::max<size_t>(memlock_limit().value_or(SIZE_MAX) / 2 / kBufferSize,
                                               SharedReceives::kFewestBuffers);
    return std::min<size_t>({kMostSharedBuffers, affordable, completions.receive_room(),
                             size_t(adapter.attributes().max_srq_wr)});
}

} // namespace

ReceiveChain::ReceiveChain() {
    for (unsigned index = 0; index < kLength; ++index) {
        Slot& slot = slots_[index];
        slot.request = {.next = index + 1 < kLength ? &slots_[index + 1].request : nullptr,
                        .sg_list = &slot.entry,
                        .num_sge = 1};
        slot.entry.length = kBufferSize;
    }
}

// A short chain takes the last slots, so that the links never change.
bool ReceiveChain::post_with(auto verb, BufferStack& buffers) noexcept {
    while (buffers.size() > 0) {
        const std::span used = std::span(slots_).last(std::min(buffers.size(), kLength));
        BufferStack rest = buffers;
        for (Slot& slot : used) {
            const PoolBuffer& buffer = rest.pop();
            slot.request.wr_id = reinterpret_cast<uintptr_t>(&buffer);
            slot.entry.addr = reinterpret_cast<uintptr_t>(buffer.data);
            slot.entry.lkey = buffer.keys.local;
        }
        buffers = rest;
        ibv_recv_wr* refused = nullptr;
        if (verb(&used.front().request, &refused) == 0) continue;
        for (; refused; refused = refused->next) buffers.push(*reinterpret_cast<PoolBuffer*>(refused->wr_id));
        return false;
    }
    return true;
}

bool ReceiveChain::post(ibv_srq* queue, BufferStack& buffers) noexcept {
    return post_with([=](auto chain, auto refused) { return ibv_post_srq_recv(queue, chain, refused); },
                     buffers);
}

bool ReceiveChain::post(ibv_qp* queue, BufferStack& buffers) noexcept {
    return post_with([=](auto chain, auto refused) { return ibv_post_recv(queue, chain, refused); }, buffers);
}

SharedReceives::SharedReceives(const Adapter& adapter, CompletionQueue& completions, BufferPool& pool,
                               ReceiveChain& chain)
    : pool_(pool), chain_(chain), most_(most_shared_buffers(adapter, completions)) {
    ibv_srq_init_attr shape{.attr = {.max_wr = most_, .max_sge = 1}};
    queue_.reset(ibv_create_srq(adapter.domain(), &shape));
    if (!queue_) fail_to_create("a shared receive queue");
    completions.hold_for_receives(most_);
    // Under a low memlock limit, the process's other domains must be able to start too.
    add_buffers(std::clamp(most_ / 8, kFewestBuffers, kUsualSharedBuffers));
    repost();
    watch_level();
}

void SharedReceives::add_buffers(size_t wanted) noexcept {
    for (; size_ < std::min<size_t>(wanted, most_); ++size_) {
        PoolBuffer* buffer = pool_.take();
        if (!buffer) return;
        spent_.push(*buffer);
    }
}

void SharedReceives::grow(size_t credits) noexcept {
    add_buffers(std::min<size_t>(size_ + size_ / 2, credits + kRepostBatch + CompletionQueue::kBatch));
    watching_ = false;
}

void SharedReceives::watch_level() noexcept {
    if (watching_ || size_ == most_) return;
    ibv_srq_attr level{.srq_limit = kLowLevel};
    watching_ = ibv_modify_srq(get(), &level, IBV_SRQ_LIMIT) == 0;
}

PrivateReceives::PrivateReceives(CompletionQueue& completions, BufferPool& pool, ReceiveChain& chain)
    : completions_(completions), pool_(pool), chain_(chain) {}

PrivateReceives::~PrivateReceives() {
    for (PoolBuffer* buffer : owned_) pool_.give(buffer);
    completions_.release_from_receives(completions_held_);
}

void PrivateReceives::stock(ibv_qp* queue, unsigned count) {
    completions_.hold_for_receives(count);
    completions_held_ = count;
    owned_.reserve(count);
    while (owned_.size() < count) {
        PoolBuffer* buffer = pool_.take();
        if (!buffer) {
            fail(FI_ENOMEM, "no room to register ", count * kBufferSize / 1024,
                 " KiB of receive buffers for another peer within the memlock limit; lower FI_IBX_CREDITS, "
                 "or ",
                 kMemlockRemedy);
        }
        owned_.push_back(buffer);
        spent_.push(*buffer);
    }
    if (!repost(queue)) fail(FI_EIO, "the adapter refused a receive buffer");
}

bool PrivateReceives::repost_one(ibv_qp* queue, PoolBuffer& buffer) noexcept {
    BufferStack one;
    one.push(buffer);
    return chain_.post(queue, one);
}

} // namespace ibx::verbs
