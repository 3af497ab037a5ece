#pragma once

#include <cassert>

#include "link/datagram/chunks.h"

// One direction of a datagram connection, at its source. It cuts frames into packets, keeps them until their
// ack, and decides what may go and what has been lost. It has no clock: a packet counts as lost only when the
// peer reports that a later transmission has arrived without it. So a peer that is slow is never sent
// anything twice.
namespace ibx::datagram {

class Sender {
public:
    static constexpr uint32_t kMostQueued = 128; // packets; a frame is taken while there are fewer

    // What a connection needs to go on later, once all has been acknowledged.
    struct Counts {
        uint32_t sequence = 0;
        uint32_t stamp = 0;
    };

    struct Packet {
        Bytes payload;
        uint32_t sequence;
        uint32_t stamp;
        PacketType type;
        bool wants_report;
        bool is_resent;
    };

    Sender(Chunks& chunks, size_t mtu, Counts counts);
    Sender(const Sender&) = delete;
    ~Sender();

    void set_mtu(size_t mtu) { payload_size_ = mtu - sizeof(Header); } // before the first frame

    bool has_room() const { return end_ - acked_ < kMostQueued; }
    // As Connection's, but null only for want of memory.
    std::byte* reserve(size_t size) noexcept {
        const size_t packets = size <= payload_size_ ? 1 : (size - 1) / payload_size_ + 1;
        reserved_ = chunks_.take(padded(size) + packets * sizeof(uint32_t));
        if (!reserved_) return nullptr;
        reserved_->size = size;
        reserved_->packets = packets;
        return reserved_->data();
    }
    void commit(PacketType type, bool confirm) noexcept {
        Chunk* const frame = reserved_;
        frame->next = nullptr;
        frame->sequence = std::exchange(end_, end_ + frame->packets);
        frame->type = type;
        frame->confirm = confirm;
        (oldest_ ? newest_->next : oldest_) = frame;
        newest_ = frame;
        if (!unsent_) unsent_ = frame;
    }

    // The fast path, for a data frame that is one packet and can go at once. In place of reserve(), commit()
    // and next().
    bool takes_short() const {
        return !unsent_ && !(lost_ | held_) && next_ - acked_ < window() && chunks_.has_spare();
    }
    [[gnu::always_inline]] Packet next_short(const ShortFrame& frame) noexcept {
        assert(takes_short());
        const size_t size = frame.size;
        const uint32_t sequence = next_;
        const uint32_t stamp = ++stamp_;
        next_ = end_ = sequence + 1;
        const bool wants_report = has_used_half_of_window();
        Chunk* const kept = chunks_.take_spare();
        *kept = {.sequence = sequence, .size = uint16_t(size), .packets = 1, .recycled = true};
        kept->type = PacketType::data;
        (oldest_ ? newest_->next : oldest_) = kept;
        newest_ = kept;
        copy_short(kept->data(), frame);
        std::memcpy(kept->data() + padded(size), &stamp, sizeof stamp);
        return {{}, sequence, stamp, PacketType::data, wants_report, false};
    }

    // Whether the windows let a packet go. If so, next() gives it and counts it as sent.
    bool may_send() const {
        if (lost_ | held_) [[unlikely]]
            return may_send_past_loss();
        return unsent_ && next_ - acked_ < window();
    }
    Packet next() noexcept {
        assert(may_send());
        if (lost_) [[unlikely]]
            return next_resend();
        Chunk& frame = *unsent_;
        Packet packet = transmit(frame, next_++);
        if (packet.type != PacketType::part) unsent_ = frame.next;
        packet.wants_report |= has_used_half_of_window();
        return packet;
    }
    uint32_t stamp_probe() { return stamp_ += kReordering; }

    // Whether the peer could have sent these. An ack may be old.
    bool is_plausible(const Header& header) const {
        return !is_after(header.ack, next_) && header.window <= kMostInFlight;
    }
    // Says how many frames that asked for it are now confirmed.
    unsigned on_ack(const Header& header) noexcept {
        if (is_after(acked_, header.ack)) return 0;
        peer_window_ = header.window;
        return header.ack == acked_ ? 0 : advance(header.ack);
    }
    // After on_ack(). Says whether a packet has been overtaken, but does not count as lost yet.
    bool on_report(uint32_t ack, const Report& report) noexcept;
    // After a pause, the windows say nothing about the path or the peer.
    void restart() { congestion_window_ = std::min(congestion_window_, kFirstWindow); }

    bool is_drained() const { return acked_ == end_; }
    bool is_held_back() const { return peer_window_ == 0; }
    uint32_t acked() const { return acked_; }
    uint32_t queued() const { return end_ - acked_; }
    uint32_t window() const { return std::min(congestion_window_, peer_window_); }
    Counts counts() const { return {end_, stamp_}; }

private:
    static constexpr uint8_t kFirstWindow = 2;
    static constexpr uint32_t kReordering =
        3; // transmissions that may pass a packet before it counts as lost

    // A report is asked for from here on, so that the first half is acknowledged before the window is used
    // up.
    bool has_used_half_of_window() const { return 2 * (next_ - acked_) >= window(); }
    static size_t padded(size_t size) { return (size + 3) & ~size_t{3}; }
    // The stamp of each packet's last transmission lies behind the frame.
    static uint32_t& stamp_of(Chunk& frame, uint32_t sequence) {
        return reinterpret_cast<uint32_t*>(frame.data() + padded(frame.size))[sequence - frame.sequence];
    }

    Packet transmit(Chunk& frame, uint32_t sequence) {
        const size_t offset = size_t{sequence - frame.sequence} * payload_size_;
        const bool is_last = frame.size - offset <= payload_size_;
        return {{frame.data() + offset, is_last ? frame.size - offset : payload_size_},
                sequence,
                stamp_of(frame, sequence) = ++stamp_,
                is_last ? frame.type : PacketType::part,
                is_last && frame.confirm,
                false};
    }
    bool may_send_past_loss() const;
    Packet next_resend() noexcept;
    unsigned advance(uint32_t ack) noexcept;

    Chunks& chunks_;
    Chunk* oldest_ = nullptr;
    Chunk* newest_ = nullptr;
    Chunk* unsent_ = nullptr; // the frame that has the packet `next_`
    Chunk* reserved_ = nullptr;
    // A bit for each packet from `acked_` on.
    uint64_t held_ = 0; // by the peer
    uint64_t lost_ = 0; // and not yet sent again

    uint32_t acked_;
    uint32_t next_; // the first that has never been sent
    uint32_t end_;
    uint32_t stamp_;
    uint32_t stamp_at_backoff_; // losses up to here belong to the burst that has been paid for
    uint16_t payload_size_ = 0;

    // The congestion window doubles with each round trip up to the threshold, and then grows by one.
    uint8_t congestion_window_ = kFirstWindow;
    uint8_t threshold_ = kMostInFlight;
    uint8_t acked_since_growth_ = 0;
    uint8_t peer_window_ = kFirstWindow;
};

} // namespace ibx::datagram
