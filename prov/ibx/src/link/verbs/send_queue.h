#pragma once

#include <algorithm>

#include "link/verbs/adapter.h"
#include "memory/buffer_pool.h"

namespace ibx::verbs {

// A send's wr_id is odd, and tells how many work requests its queue had taken with it. A lone frame's
// says none.
constexpr uint64_t id_of(uint64_t sequence) { return sequence << 1 | 1; }
inline bool is_send(const ibv_wc& completion) { return completion.wr_id & 1; }
inline uint64_t sequence_of(const ibv_wc& completion) { return completion.wr_id >> 1; }

// What the send queues of a link share: the prebuilt chain for the next doorbell, which one of them
// fills at a time, the buffers, and the budget of unretired work requests.
struct SendPath {
    struct Slot {
        ibv_send_wr request;
        ibv_sge entries[kMaxFragments];
        alignas(8) std::byte inline_frame[kMostInlineBytes];
    };

    SendPath(const Adapter& adapter, RegistrationCache& cache, RequestLimits request_limits, unsigned budget);
    SendPath(const SendPath&) = delete;

    static constexpr size_t kFewestBuffers = 8;
    static constexpr unsigned kLongChain = 32; // no reason to hold a doorbell for more

    bool chain_is_empty() const { return chain_end == chain.data(); }
    bool chain_is_long() const { return chain_end >= &chain[kLongChain]; }

    Slot* chain_end;
    unsigned budget_left;
    // Below this every doorbell is signalled, so idle queues never hold more than half of the budget.
    unsigned budget_low;
    RequestLimits limits;
    bool iwarp;
    bool replenished = false; // budget or buffers have come back since anyone last found none
    struct {
        uint64_t retired, signalled, doorbells;
    } counts{};

    ibv_send_wr* refused = nullptr; // never read, since a refusal ends the connection
    Slot lone{};                    // prebuilt as an unsignalled inline SEND, which goes by itself
    BufferPool buffers;
    PoolBuffer& sink; // where the peers' scratch bytes are read to
    std::array<Slot, kMostSendSlots + 1> chain{};
};

// One queue pair's send slots. The adapter frees a slot only when the completion of a later request is
// polled, so they are counted here, and a full queue always has a signalled request in it.
class SendQueue {
public:
    static constexpr unsigned kSignalInterval = 20;

    explicit SendQueue(SendPath& path) : longest_request(path.limits.bytes), path_(path) {}

    // One more slot is always kept, for a trailing READ.
    bool has_slots(unsigned count) const { return unretired() + count < path_.limits.slots; }
    bool has_room(unsigned count) const { return has_slots(count) && count < path_.budget_left; }

    // The short way for an inline frame, around the chain. It is open only while nothing needs a signal.
    bool takes_lone_frame(size_t size) const {
        return posted_ < lone_until_ && size <= path_.limits.inline_bytes &&
               path_.budget_left > path_.budget_low;
    }
    void set_lone_frame(const std::byte* frame, size_t size) {
        path_.lone.entries[0].addr = reinterpret_cast<uintptr_t>(frame);
        path_.lone.entries[0].length = size;
    }
    std::byte* begin_lone_frame(size_t size) {
        set_lone_frame(path_.lone.inline_frame, size);
        return path_.lone.inline_frame;
    }
    int post_lone_frame(ibv_qp* queue) {
        ++posted_;
        --path_.budget_left;
        return post(queue, path_.lone.request);
    }
    // The same for the frame whose turn it is to be signalled.
    bool takes_signalled_lone_frame(size_t size) const {
        return lone_until_ != 0 && posted_ + 1 >= signal_due_ && has_room(1) &&
               size <= path_.limits.inline_bytes;
    }
    int post_signalled_lone_frame(ibv_qp* queue);
    void chain_lone_frame();
    void allow_lone_frames(bool allowed) {
        lone_until_ =
            allowed && !read_due_ ? std::min(signal_due_ - 1, retired_ + path_.limits.slots - 1) : 0;
    }

    // These add to the chain, and need room.
    ibv_send_wr& add(ibv_wr_opcode opcode, unsigned flags) {
        ibv_send_wr& request = path_.chain_end++->request;
        --path_.budget_left;
        request.wr_id = id_of(++posted_);
        request.opcode = opcode;
        request.send_flags = flags;
        return request;
    }
    std::byte* add_frame(size_t size); // null if it needs a buffer and there is none
    ibv_send_wr& add_read() {
        ibv_send_wr& request = add(IBV_WR_RDMA_READ, 0);
        read_slots_ |= last_slot();
        read_due_ = false;
        signal_doorbell();
        return request;
    }
    void add_probe(); // once it completes, the peer's adapter has all that came before

    // These are about the request added last.
    void signal_now();
    void signal_doorbell() { signal_due_ = 1; }
    void follow_with_read() { read_due_ = true; }
    void confirm() {
        confirmed_slots_ |= last_slot();
        signal_doorbell();
    }

    // Posts the chain, which is not empty. Gives the adapter's error number.
    int ring(ibv_qp* queue) {
        if (signal_due() || read_due_) [[unlikely]] {
            finish_chain();
        }
        ibv_send_wr& last = path_.chain_end[-1].request;
        ibv_send_wr* const unused = std::exchange(last.next, nullptr);
        path_.chain_end = path_.chain.data();
        const int error = post(queue, path_.chain[0].request);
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
    unsigned unretired() const { return posted_ - retired_; }
    bool awaits_completion() const { return signalled_ > retired_; }
    bool awaits_read() const { return read_slots_ != 0; }
    bool owes_read() const { return read_due_ && !awaits_read(); }
    // Whether the peer's adapter has all that was posted, and whether a completion will say so.
    bool delivered() const { return (path_.iwarp ? answered_ : retired_) == posted_; }
    bool ends_in_probe() const;

    Scratch peer_scratch;
    uint32_t longest_request; // of READs and WRITEs
    bool probes_by_read = false;

private:
    static void set_entry(ibv_send_wr& request, const std::byte* data, size_t size, uint32_t key) {
        request.num_sge = 1;
        *request.sg_list = {reinterpret_cast<uintptr_t>(data), uint32_t(size), key};
    }

    int post(ibv_qp* queue, ibv_send_wr& first) {
        ++path_.counts.doorbells;
        return ibv_post_send(queue, &first, &path_.refused);
    }

    uint64_t last_slot() const { return uint64_t{1} << (unretired() - 1); }
    bool signal_due() const { return posted_ >= signal_due_ || path_.budget_left < path_.budget_low; }
    void finish_chain();
    inline void add_scratch_read();
    inline unsigned retirable() const;
    inline void free_slots(unsigned count);

    SendPath& path_;

    // Each counts work requests from the start of the connection, up to and including the one named.
    uint64_t posted_ = 0;
    uint64_t retired_ = 0;
    uint64_t signal_due_ = kSignalInterval;
    uint64_t lone_until_ = 0;
    uint64_t signalled_ = 0;
    uint64_t completed_ = 0;
    uint64_t read_completed_ = 0;
    uint64_t answered_ = 0; // the last retired READ
    bool read_due_ = false;

    // One bit for each unretired request, the oldest lowest.
    uint64_t read_slots_ = 0;
    uint64_t confirmed_slots_ = 0;
    uint64_t buffered_slots_ = 0;
    PoolBuffer* oldest_buffer_ = nullptr;
    PoolBuffer* newest_buffer_ = nullptr;
};

} // namespace ibx::verbs
