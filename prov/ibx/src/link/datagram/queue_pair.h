#pragma once

#include "link/datagram/chunks.h"
#include "link/datagram/paths.h"
#include "link/verbs/receive_queue.h"

// One unreliable datagram (UD) queue pair, with a completion queue and buffers of its own. The adapter drops
// what finds no receive posted, so nothing here promises delivery.
namespace ibx::datagram {

constexpr size_t kGrhSize = 40; // the adapter leaves this much room before each datagram

class QueuePair {
public:
    static constexpr int kBatch = 32;

    // Throws Failure. `inline_bytes` is the limit of the adapter's RC queue pairs.
    QueuePair(verbs::Adapter& adapter, uint32_t inline_bytes);
    QueuePair(const QueuePair&) = delete;
    ~QueuePair();

    // Joins the partition that the attributes for INIT name, and moves to RTS. Throws Failure, also if it has
    // joined another.
    void start(ibv_qp_attr attributes);
    // Has so many buffers posted, as far as its limits allow.
    void grow_to(size_t buffers) noexcept;

    // If this is false, a completion will come.
    bool can_send() noexcept { return posted_ - completed_ < slots_ && (next_buffer_ || take_buffer()); }
    // False if the adapter refuses.
    [[gnu::always_inline]] bool send(const Header& header, Bytes payload, const Path& path,
                                     uint32_t qp_num) noexcept {
        wr_.wr.ud.ah = path.handle.get();
        wr_.wr.ud.remote_qpn = qp_num;
        ++posted_;
        if (sizeof header + payload.size() > inline_bytes_ || --until_signal_ <= 0) [[unlikely]]
            return send_slow(header, payload);
        return post_inline(header, payload);
    }
    // The fast path, for a frame that goes inline and unsignalled. Its datagram is built in one piece.
    bool takes_short(const ShortFrame& frame) const {
        return until_signal_ > 1 && posted_ - completed_ < slots_ &&
               sizeof(Header) + frame.size <= inline_bytes_;
    }
    Header& short_header() { return short_.header; }
    [[gnu::always_inline]] bool send_short(const ShortFrame& frame, const Path& path,
                                           uint32_t qp_num) noexcept {
        short_.wr.wr.ud.ah = path.handle.get();
        short_.wr.wr.ud.remote_qpn = qp_num;
        short_.sge.length = sizeof(Header) + frame.size;
        ++posted_;
        --until_signal_;
        copy_short(short_.payload, frame);
        return post_(qp_.get(), &short_.wr, &refused_) == 0;
    }
    void signal_next() { until_signal_ = 0; }

    // The batch is valid until the next call.
    std::span<const ibv_wc> poll() noexcept {
        const int count = ibv_poll_cq(cq_.get(), kBatch, completions_.data());
        if (count < 0) unreadable_ = true;
        return {completions_.data(), size_t(std::max(count, 0))};
    }
    void on_sent(uint64_t wr) noexcept;
    // True when enough have come back to call repost().
    bool give_back(verbs::ReceiveBuffer& buffer) {
        spent_.push(buffer);
        return spent_.size() >= kRepostBatch;
    }
    void repost() noexcept { spent_.post(qp_.get()); }
    // The way back to where a datagram came from. Throws Failure.
    ibv_ah_attr path_back(ibv_wc completion) const;

    bool arm() noexcept; // as verbs::Cq's
    int fd() const { return channel_->fd; }
    bool is_unreadable() const { return unreadable_; }
    bool owns(const verbs::AdapterEvent& event) const;

    uint32_t number() const { return qp_->qp_num; }
    size_t mtu() const { return mtu_; }
    size_t buffers() const { return receives_.size(); }
    uint64_t posted() const { return posted_; }
    uint64_t completed() const { return completed_; }
    void report(Statistics& statistics) const;

    Paths paths;

private:
    static constexpr unsigned kRepostBatch = 16;
    static constexpr int kSignalInterval = 32;

    bool post_inline(const Header& header, Bytes payload) noexcept {
        sges_[0].addr = reinterpret_cast<uintptr_t>(&header);
        sges_[1].addr = reinterpret_cast<uintptr_t>(payload.data());
        sges_[1].length = payload.size();
        wr_.num_sge = 1 + !payload.empty();
        return post_(qp_.get(), &wr_, &refused_) == 0;
    }
    bool send_slow(const Header& header, Bytes payload) noexcept;
    bool take_buffer() noexcept;

    verbs::Adapter& adapter_;
    const size_t mtu_;
    const unsigned slots_;
    const unsigned most_buffers_;
    uint32_t inline_bytes_;
    verbs::DataCalls::PostChain post_;
    std::optional<uint16_t> pkey_index_; // from start() on

    BufferPool send_buffers_;
    BufferPool receive_buffers_;
    std::deque<verbs::ReceiveBuffer> receives_;
    verbs::ReceiveChain spent_;
    PoolBuffer* next_buffer_ = nullptr; // for the next datagram that does not go inline
    std::vector<PoolBuffer*> busy_;     // by WR, modulo `slots_`
    unsigned busy_count_ = 0;

    Handle<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
    Handle<ibv_cq, ibv_destroy_cq> cq_;
    Handle<ibv_qp, ibv_destroy_qp> qp_;

    ibv_send_wr wr_{}; // prebuilt as an unsignalled inline SEND
    ibv_sge sges_[2]{};
    struct {
        ibv_send_wr wr;
        ibv_sge sge;
        Header header;
        std::byte payload[sizeof ShortFrame::bytes];
    } short_{};
    ibv_send_wr* refused_ = nullptr;
    uint64_t posted_ = 0;
    uint64_t completed_ = 0;
    int until_signal_ = 0;
    bool unreadable_ = false;
    std::array<ibv_wc, kBatch> completions_;
};

} // namespace ibx::datagram
