#pragma once

#include <algorithm>
#include <cassert>

#include "link/verbs/paths/data_path.h"
#include "link/verbs/wire.h"
#include "memory/buffer_pool.h"

// Posting send WRs: what a link's QPs share for it, and each QP's count of send slots. No send queue
// overflows, the CQ's send budget is never exceeded, and few WRs are signalled. A WR is retired once a
// completion has shown that the adapter is done with it.
namespace ibx::verbs {

// A send's wr_id is odd, which tells it from a receive's. The other bits are the WR's sequence number on its
// QP, counted from 1. An unsignalled single frame has 0 there, since its WR is built once.
constexpr uint64_t id_of(uint64_t sequence) { return sequence << 1 | 1; }
static_assert(id_of(0) == DataCalls::kFrameId);
inline bool is_send(const ibv_wc& completion) { return completion.wr_id & 1; }
inline uint64_t sequence_of(const ibv_wc& completion) { return completion.wr_id >> 1; }

// How many packet sequence numbers (PSNs) a WR takes. A frame that goes inline is shorter than any MTU.
constexpr uint32_t packets_for(uint32_t bytes, unsigned mtu_shift) { return ((bytes - 1) >> mtu_shift) + 1; }
static_assert(kMostInlineBytes <= 256);
static_assert(std::min(kMostInlineBytes, sizeof(ShortFrame)) >= DataCalls::kReadAhead);

// What the send queues of a link share: one prebuilt chain of WRs, which one queue fills at a time and posts
// with one doorbell, the send and bounce buffers, and the budget of unretired WRs.
struct SendPath {
    struct Slot {
        ibv_send_wr wr;
        ibv_sge sges[kMaxFragments];
        alignas(8) std::byte inline_frame[kMostInlineBytes];
    };

    SendPath(Adapter& adapter, const DataPath& data_path, SendLimits send_limits, unsigned budget);
    SendPath(const SendPath&) = delete;

    static constexpr size_t kFewestBuffers = 8;
    static constexpr unsigned kLongChain = 32; // no reason to hold a doorbell for more

    bool chain_is_empty() const { return chain_end == chain.data(); }
    bool chain_is_long() const { return chain_end >= &chain[kLongChain]; }

    DataCalls::PostChain post_chain;
    DataCalls::PostFrame post_frame;
    Slot* chain_end;
    unsigned budget_left;
    // Below this every doorbell is signalled, so idle queues never hold more than half of the budget.
    unsigned budget_low;
    SendLimits limits;
    unsigned signal_interval; // one WR in so many is signalled in any case
    bool iwarp;
    bool replenished = false; // budget or buffers have come back since anyone last found none
    struct {
        uint64_t retired, signalled, doorbells, bytes;
    } counts{};

    ibv_send_wr* bad_wr = nullptr; // never read, since a failed post ends the connection
    Slot single{};                 // prebuilt as an unsignalled inline SEND, which goes by itself
    BufferPool buffers;
    PoolBuffer& scratch_buffer; // where the peers' scratch bytes are read to
    std::array<Slot, kMostSendSlots + 1> chain{};
};

// One queue pair's send slots. The adapter frees a slot only when the completion of a later request is
// polled, so they are counted here, and a full queue always has a signalled request in it.
class SendQueue {
public:
    explicit SendQueue(SendPath& path)
        : max_wr_bytes(path.limits.bytes), path_(path), signal_due_(path.signal_interval) {}

    // One more slot is always kept, for a trailing READ.
    bool has_slots(unsigned count) const { return unretired() + count < path_.limits.slots; }
    bool has_room(unsigned count) const { return has_slots(count) && count < path_.budget_left; }

    // The fast path: a single inline frame is posted with its own prebuilt WR, and not through the chain. It
    // applies only while nothing needs to be signalled.
    bool takes_single_frame(size_t size) const {
        return posted_ < single_until_ && size <= path_.limits.inline_bytes &&
               path_.budget_left > path_.budget_low;
    }
    std::byte* begin_single_frame(size_t size) {
        path_.single.sges[0].length = size;
        return path_.single.inline_frame;
    }
    Bytes begun_single_frame() const { return {path_.single.inline_frame, path_.single.sges[0].length}; }
    int post_single_frame(ibv_qp* qp, Bytes frame) {
        count_single_frame(frame);
        return path_.post_frame(qp, frame.data(), frame.size(), path_.single.wr);
    }
    // The same for the frame whose turn it is to be signalled.
    bool takes_signalled_single_frame(size_t size) const {
        return single_until_ != 0 && posted_ + 1 >= signal_due_ && has_room(1) &&
               size <= path_.limits.inline_bytes;
    }
    int post_signalled_single_frame(ibv_qp* qp, Bytes frame);
    void chain_single_frame();
    void allow_single_frames(bool allowed) {
        single_until_ =
            allowed && !read_due_ ? std::min(signal_due_ - 1, retired_ + path_.limits.slots - 1) : 0;
    }

    // These add a WR to the chain. The caller has checked has_room().
    ibv_send_wr& add(ibv_wr_opcode opcode, unsigned flags) {
        assert(unretired() < path_.limits.slots && path_.budget_left > 0);
        ibv_send_wr& wr = path_.chain_end++->wr;
        assert(path_.chain_end < path_.chain.end());
        --path_.budget_left;
        wr.wr_id = id_of(++posted_);
        wr.opcode = opcode;
        wr.send_flags = flags;
        return wr;
    }
    std::byte* add_frame(size_t size); // null if it needs a buffer and there is none
    void add_probe();                  // once it completes, the peer's adapter has all that came before

    // These apply to the WR that was added last. signal_doorbell() has the chain's last WR signalled when it
    // is posted.
    void signal_now();
    void note_size(uint32_t bytes) {
        further_packets_ += packets_for(bytes, mtu_shift) - 1;
        path_.counts.bytes += bytes;
    }
    void signal_doorbell() { signal_due_ = 1; }
    void note_read() {
        read_slots_ |= last_slot();
        read_due_ = false;
        signal_doorbell();
    }
    void follow_with_read() { read_due_ = true; }
    void confirm() {
        confirmed_slots_ |= last_slot();
        signal_doorbell();
    }

    // Posts the chain, which is not empty. Gives the adapter's error number.
    int ring(ibv_qp* qp) {
        assert(!path_.chain_is_empty());
        if (signal_due() || read_due_) [[unlikely]] {
            finish_chain();
        }
        ibv_send_wr& last = path_.chain_end[-1].wr;
        ibv_send_wr* const unused = std::exchange(last.next, nullptr);
        path_.chain_end = path_.chain.data();
        ++path_.counts.doorbells;
        const int error = path_.post_chain(qp, &path_.chain[0].wr, &path_.bad_wr);
        last.next = unused;
        return error;
    }

    void note_completion(uint64_t sequence) {
        if (sequence <= retired_) return;
        completed_ = std::max(completed_, sequence);
        if (read_slots_ >> (sequence - retired_ - 1) & 1) read_completed_ = sequence;
    }
    // Frees the slots of all that has completed. Gives the number of frames that this confirms.
    unsigned retire();
    // The queue pair is gone.
    void abandon();

    uint64_t posted() const { return posted_; }
    uint64_t retired() const { return retired_; }
    uint64_t answered() const { return answered_; }
    uint32_t packets() const { return posted_ + further_packets_; } // of all that was added, modulo 2^32
    unsigned unretired() const { return posted_ - retired_; }
    bool awaits_completion() const { return signalled_ > retired_; }
    bool awaits_read() const { return read_slots_ != 0; }
    bool owes_read() const { return read_due_ && !awaits_read(); }
    // Whether the peer's adapter has all that was posted, and whether a completion will say so.
    bool delivered() const { return last_delivered() == posted_; }
    uint64_t last_delivered() const { return path_.iwarp ? answered_ : retired_; }
    bool ends_in_probe() const;

    Scratch peer_scratch;
    uint32_t max_wr_bytes;        // of READs and WRITEs
    uint32_t refused_packets = 0; // which were posted, and no transfer in flight accounts for
    bool probes_by_read = false;
    uint8_t mtu_shift = 31; // iWARP has no packets to count
    // A transfer is added in part. Nothing may come between its WRs, so that its packets can be counted off.
    bool inside_transfer = false;

private:
    static void set_sge(ibv_send_wr& wr, const std::byte* data, size_t size, uint32_t key) {
        wr.num_sge = 1;
        *wr.sg_list = {reinterpret_cast<uintptr_t>(data), uint32_t(size), key};
    }

    void count_single_frame(Bytes frame) {
        assert(has_room(1) && path_.chain_is_empty());
        ++posted_;
        --path_.budget_left;
        ++path_.counts.doorbells;
        path_.counts.bytes += frame.size();
    }

    uint64_t last_slot() const { return uint64_t{1} << (unretired() - 1); }
    bool signal_due() const { return posted_ >= signal_due_ || path_.budget_left < path_.budget_low; }
    void finish_chain();
    inline void add_scratch_read();
    inline unsigned retirable() const;
    inline void free_slots(unsigned count);

    SendPath& path_;

    // Sequence numbers of WRs.
    uint64_t posted_ = 0; // the last one added
    uint64_t retired_ = 0;
    uint64_t signal_due_;          // a chain that reaches this one is signalled
    uint64_t single_until_ = 0;    // single frames may go up to this one
    uint64_t signalled_ = 0;       // the last one signalled
    uint64_t completed_ = 0;       // the highest that a completion has named
    uint64_t read_completed_ = 0;  // the same among READs
    uint64_t answered_ = 0;        // the last retired READ
    uint32_t further_packets_ = 0; // beyond one for each WR
    bool read_due_ = false;        // a write awaits a READ of the scratch byte

    // One bit for each unretired request, the oldest lowest.
    uint64_t read_slots_ = 0;
    uint64_t confirmed_slots_ = 0;
    uint64_t buffered_slots_ = 0;
    PoolBuffer* oldest_buffer_ = nullptr;
    PoolBuffer* newest_buffer_ = nullptr;
};

} // namespace ibx::verbs
