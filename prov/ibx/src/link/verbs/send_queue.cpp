#include "link/verbs/send_queue.h"

#include <bit>

namespace ibx::verbs {
namespace {

// Soft-iWARP hands the pages of an unsignalled payload of this size to TCP without a copy, and TCP may still
// use them after a later WR has completed.
constexpr size_t kZeroCopyPayload = 4096;

constexpr unsigned kShortestSignalInterval = 20;

uint64_t lowest_bits(unsigned count) { return (uint64_t{1} << count) - 1; }

} // namespace

SendPath::SendPath(Adapter& adapter, const DataPath& data_path, SendLimits send_limits, unsigned budget)
    : post_chain(data_path.calls().post_chain),
      post_frame(data_path.calls().post_frame),
      budget_left(budget),
      budget_low(budget / 2),
      limits(send_limits),
      signal_interval(std::max(limits.slots / 2, kShortestSignalInterval)),
      iwarp(adapter.is_iwarp()),
      buffers(adapter.cache(), {"send buffers", kBufferSize, kFewestBuffers}),
      scratch_buffer(*buffers.take()) {
    single.wr = {.wr_id = id_of(0),
                 .sg_list = single.sges,
                 .num_sge = 1,
                 .opcode = IBV_WR_SEND,
                 .send_flags = IBV_SEND_INLINE};
    chain_end = chain.data();
    for (size_t index = 0; index < kMostSendSlots; ++index) {
        chain[index].wr.next = &chain[index + 1].wr;
        chain[index].wr.sg_list = chain[index].sges;
    }
}

int SendQueue::post_signalled_single_frame(ibv_qp* qp, Bytes frame) {
    count_single_frame(frame);
    signalled_ = posted_;
    signal_due_ = posted_ + path_.signal_interval;
    ++path_.counts.signalled;
    allow_single_frames(true);
    ibv_sge sge{reinterpret_cast<uintptr_t>(frame.data()), uint32_t(frame.size())};
    ibv_send_wr wr = path_.single.wr;
    wr.wr_id = id_of(posted_);
    wr.sg_list = &sge;
    wr.send_flags |= IBV_SEND_SIGNALED;
    return path_.post_chain(qp, &wr, &path_.bad_wr);
}

void SendQueue::chain_single_frame() {
    const Bytes frame = begun_single_frame();
    std::memcpy(add_frame(frame.size()), frame.data(), frame.size());
}

std::byte* SendQueue::add_frame(size_t size) {
    if (size <= path_.limits.inline_bytes) {
        std::byte* frame = path_.chain_end->inline_frame;
        set_sge(add(IBV_WR_SEND, IBV_SEND_INLINE), frame, size, 0);
        note_size(size);
        return frame;
    }
    PoolBuffer* buffer = path_.buffers.take();
    if (!buffer) return nullptr;
    if (buffered_slots_) {
        newest_buffer_->next = buffer;
    } else {
        oldest_buffer_ = buffer;
    }
    newest_buffer_ = buffer;
    set_sge(add(IBV_WR_SEND, 0), buffer->data, size, buffer->keys.local);
    note_size(size);
    buffered_slots_ |= last_slot();
    // If this WR stayed unsignalled, it would keep its buffer for as long as the connection is idle.
    signal_doorbell();
    if (path_.iwarp && size >= kZeroCopyPayload) signal_now();
    return buffer->data;
}

void SendQueue::add_scratch_read() {
    ibv_send_wr& wr = add(IBV_WR_RDMA_READ, 0);
    note_read();
    set_sge(wr, path_.scratch_buffer.data, 1, path_.scratch_buffer.keys.local);
    wr.wr.rdma = {peer_scratch.address, peer_scratch.key};
}

// On iWARP only a READ's completion proves that the peer answered. Other WRs complete when TCP has their
// data.
void SendQueue::add_probe() {
    if (path_.iwarp || read_due_ || (probes_by_read && peer_scratch.address)) {
        add_scratch_read();
    } else {
        ibv_send_wr& wr = add(IBV_WR_RDMA_WRITE, 0);
        wr.num_sge = 0;
        wr.wr.rdma = {};
    }
    signal_now();
}

bool SendQueue::ends_in_probe() const {
    return unretired() > 0 && signalled_ == posted_ && (!path_.iwarp || (read_slots_ & last_slot()));
}

void SendQueue::signal_now() {
    signal_due_ = posted_ + path_.signal_interval;
    if (std::exchange(signalled_, posted_) == posted_) return;
    path_.chain_end[-1].wr.send_flags |= IBV_SEND_SIGNALED;
    ++path_.counts.signalled;
}

// While one READ is under way, inline writes gather behind it and share the next.
void SendQueue::finish_chain() {
    if (read_due_ && !inside_transfer && (signal_due() || !awaits_read())) add_scratch_read();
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
    assert(count <= unretired());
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
