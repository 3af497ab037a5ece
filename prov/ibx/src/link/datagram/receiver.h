#pragma once

#include "link/datagram/chunks.h"

// One direction of a datagram connection, at its sink. It puts packets in order, drops those that it has had,
// and joins them into frames. What it has no memory for it does not acknowledge, so that comes again.
namespace ibx::datagram {

class Receiver {
public:
    struct Counts {
        uint32_t expected = 0;
        uint32_t echo = 0;
    };

    enum class Outcome : uint8_t { frame, taken, duplicate, outside_window, no_memory, too_long };

    // A whole frame. Its bytes are the packet's own, or last until Chunks::free_spent().
    struct Frame {
        Bytes bytes;
        PacketType type;
    };

    Receiver(Chunks& chunks, size_t longest_frame, Counts counts)
        : chunks_(chunks), expected_(counts.expected), echo_(counts.echo), longest_frame_(longest_frame) {}
    Receiver(const Receiver&) = delete;
    ~Receiver();

    // The fast path: whether this is the next packet, and a frame by itself. If so, it has been taken.
    bool takes_whole(const Header& header) {
        if (header.sequence != expected_ || held_ || joining_) return false;
        ++expected_;
        note_stamp(header.stamp);
        return true;
    }
    // For any packet with a sequence number. Outcome::frame sets `frame`.
    Outcome take(const Header& header, Bytes payload, Frame& frame) noexcept;
    // The same for a packet that came early, once it is the next.
    bool has_due() const { return held_ & 1; }
    Outcome take_due(Frame& frame) noexcept;

    void note_stamp(uint32_t stamp) {
        if (is_after(stamp, echo_)) echo_ = stamp;
    }

    uint32_t expected() const { return expected_; }
    Report report() const { return {held_, echo_}; }
    bool has_gap() const { return held_ != 0; }
    bool is_empty() const { return !held_ && !joining_; }
    Counts counts() const { return {expected_, echo_}; }

private:
    Outcome take_in_turn(PacketType type, Bytes payload, Frame& frame) noexcept;
    Outcome hold(const Header& header, Bytes payload) noexcept;

    Chunks& chunks_;
    Chunk* early_ = nullptr;   // in order
    Chunk* joining_ = nullptr; // the parts of the next frame
    uint64_t held_ = 0;        // as Report's
    uint32_t expected_;
    uint32_t echo_;
    uint32_t longest_frame_;
};

} // namespace ibx::datagram
