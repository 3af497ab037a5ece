#include "link/datagram/sender.h"

namespace ibx::datagram {
namespace {

uint64_t without_lowest(uint64_t bits, uint32_t count) { return count < kMostInFlight ? bits >> count : 0; }

} // namespace

Sender::Sender(Chunks& chunks, size_t mtu, Counts counts)
    : chunks_(chunks),
      acked_(counts.sequence),
      next_(acked_),
      end_(acked_),
      stamp_(counts.stamp),
      stamp_at_backoff_(stamp_) {
    set_mtu(mtu);
}

Sender::~Sender() { chunks_.give_all(oldest_); }

// What the peer holds or has lost is no longer on the way.
bool Sender::may_send_past_loss() const {
    const uint32_t on_the_way = next_ - acked_ - std::popcount(held_ | lost_);
    if (on_the_way >= window()) return false;
    return lost_ || (unsent_ && next_ - acked_ < kMostInFlight);
}

Sender::Packet Sender::next_resend() noexcept {
    const uint32_t sequence = acked_ + std::countr_zero(lost_);
    lost_ &= lost_ - 1;
    Chunk* frame = oldest_;
    while (sequence - frame->sequence >= frame->packets) frame = frame->next;
    Packet packet = transmit(*frame, sequence);
    packet.wants_report = packet.is_resent = true;
    return packet;
}

unsigned Sender::advance(uint32_t ack) noexcept {
    const uint32_t count = ack - std::exchange(acked_, ack);
    if (held_ | lost_) [[unlikely]] {
        held_ = without_lowest(held_, count);
        lost_ = without_lowest(lost_, count);
    }
    if (congestion_window_ < threshold_) {
        congestion_window_ = std::min<uint32_t>(congestion_window_ + count, threshold_);
    } else if (congestion_window_ < kMostInFlight && (acked_since_growth_ += count) >= congestion_window_) {
        acked_since_growth_ = 0;
        ++congestion_window_;
    }

    unsigned confirmed = 0;
    while (oldest_ && !is_after(oldest_->sequence + oldest_->packets, ack)) {
        confirmed += oldest_->confirm;
        chunks_.give(std::exchange(oldest_, oldest_->next));
    }
    return confirmed;
}

// A report may be old. It still tells the truth about the transmissions up to its echo.
bool Sender::on_report(uint32_t ack, const Report& report) noexcept {
    const uint32_t sent = next_ - acked_;
    if (sent == 0) return false;
    held_ |= without_lowest(report.held, acked_ - ack) & (UINT64_MAX >> (kMostInFlight - sent));
    lost_ &= ~held_;

    bool backs_off = false, is_overtaken = false;
    Chunk* frame = oldest_;
    for (uint32_t sequence = acked_; sequence != next_; ++sequence) {
        if (sequence - frame->sequence == frame->packets) frame = frame->next;
        const uint64_t bit = uint64_t{1} << (sequence - acked_);
        const uint32_t stamp = stamp_of(*frame, sequence);
        if (((held_ | lost_) & bit) || !is_after(report.echo, stamp)) continue;
        if (report.echo - stamp < kReordering) {
            is_overtaken = true;
        } else {
            lost_ |= bit;
            backs_off |= is_after(stamp, stamp_at_backoff_);
        }
    }
    if (backs_off) {
        congestion_window_ = threshold_ = std::max<uint32_t>(window() / 2, 1);
        acked_since_growth_ = 0;
        stamp_at_backoff_ = stamp_;
    }
    return is_overtaken;
}

} // namespace ibx::datagram
