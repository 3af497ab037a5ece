#include "link/verbs/send_queue.h"

#include <algorithm>
#include <bit>

namespace ibx::verbs {
namespace {

// Software iWARP lends an unsignalled payload of this size to TCP, past any later completion.
constexpr size_t kLentPayload = 4096;

uint64_t lowest_bits(unsigned count) { return (uint64_t{1} << count) - 1; }

} // namespace

SendPath::SendPath(const Adapter& adapter, RegistrationCache& cache, RequestLimits request_limits,
                   unsigned budget)
    : budget_left(budget),
      budget_low(budget / 2),
      limits(request_limits),
      iwarp(adapter.is_iwarp()),
      buffers(cache, {"send buffers", kBufferSize, kFewestBuffers}),
      sink(*buffers.take()) {
    lone.request = {.wr_id = id_of(0),
                    .sg_list = lone.entries,
                    .num_sge = 1,
                    .opcode = IBV_WR_SEND,
                    .send_flags = IBV_SEND_INLINE};
    chain_end = chain.data();
    for (size_t index = 0; index < kMostSendSlots; ++index) {
        chain[index].request.next = &chain[index + 1].request;
        chain[index].request.sg_list = chain[index].entries;
    }
}

int SendQueue::post_signalled_lone_frame(ibv_qp* queue) {
    ibv_send_wr request = path_.lone.request;
    signalled_ = ++posted_;
    signal_due_ = posted_ + kSignalInterval;
    request.wr_id = id_of(posted_);
    request.send_flags |= IBV_SEND_SIGNALED;
    --path_.budget_left;
    ++path_.counts.signalled;
    allow_lone_frames(true);
    return post(queue, request);
}

void SendQueue::chain_lone_frame() {
    const size_t size = path_.lone.entries[0].length;
    std::memcpy(add_frame(size), path_.lone.inline_frame, size);
}

std::byte* SendQueue::add_frame(size_t size) {
    if (size <= path_.limits.inline_bytes) {
        std::byte* frame = path_.chain_end->inline_frame;
        set_entry(add(IBV_WR_SEND, IBV_SEND_INLINE), frame, size, 0);
        return frame;
    }
    PoolBuffer* buffer = path_.buffers.take();
    if (!buffer) return nullptr;
    (buffered_slots_ ? newest_buffer_->next : oldest_buffer_) = buffer;
    newest_buffer_ = buffer;
    set_entry(add(IBV_WR_SEND, 0), buffer->data, size, buffer->keys.local);
    buffered_slots_ |= last_slot();
    // An unsignalled tail would keep the buffer for as long as the connection is idle.
    signal_doorbell();
    if (path_.iwarp && size >= kLentPayload) signal_now();
    return buffer->data;
}

void SendQueue::add_scratch_read() {
    ibv_send_wr& request = add_read();
    set_entry(request, path_.sink.data, 1, path_.sink.keys.local);
    request.wr.rdma = {peer_scratch.address, peer_scratch.key};
}

// On iWARP only a READ involves the peer: all else completes when TCP has it.
void SendQueue::add_probe() {
    if (path_.iwarp || read_due_ || (probes_by_read && peer_scratch.address)) {
        add_scratch_read();
    } else {
        ibv_send_wr& request = add(IBV_WR_RDMA_WRITE, 0);
        request.num_sge = 0;
        request.wr.rdma = {};
    }
    signal_now();
}

bool SendQueue::ends_in_probe() const {
    return unretired() > 0 && signalled_ == posted_ && (!path_.iwarp || (read_slots_ & last_slot()));
}

void SendQueue::signal_now() {
    signal_due_ = posted_ + kSignalInterval;
    if (std::exchange(signalled_, posted_) == posted_) return;
    path_.chain_end[-1].request.send_flags |= IBV_SEND_SIGNALED;
    ++path_.counts.signalled;
}

// While one READ is under way, inline writes gather behind it and share the next.
void SendQueue::finish_chain() {
    if (read_due_ && (signal_due() || !awaits_read())) add_scratch_read();
    if (signal_due()) signal_now();
}

// iWARP may complete a SEND or a WRITE while an earlier READ is still under way.
unsigned SendQueue::retirable() const {
    const unsigned count = completed_ - retired_;
    if (!path_.iwarp) return count;
    const uint64_t unanswered = read_slots_ & ~lowest_bits(std::max(read_completed_, retired_) - retired_);
    return std::min<unsigned>(count, std::countr_zero(unanswered));
}

unsigned SendQueue::retire() {
    const unsigned count = retirable();
    const uint64_t slots = lowest_bits(count);
    if (read_slots_ & slots) answered_ = retired_ + std::bit_width(read_slots_ & slots);
    const unsigned confirmed = confirmed_slots_ ? std::popcount(confirmed_slots_ & slots) : 0;
    free_slots(count);
    return confirmed;
}

void SendQueue::abandon() {
    free_slots(unretired());
    completed_ = retired_;
}

void SendQueue::free_slots(unsigned count) {
    for (uint64_t slots = buffered_slots_ & lowest_bits(count); slots; slots &= slots - 1) {
        path_.buffers.give(std::exchange(oldest_buffer_, oldest_buffer_->next));
    }
    read_slots_ >>= count;
    confirmed_slots_ >>= count;
    buffered_slots_ >>= count;
    retired_ += count;
    path_.budget_left += count;
    path_.replenished |= count > 0;
    path_.counts.retired += count;
}

} // namespace ibx::verbs
