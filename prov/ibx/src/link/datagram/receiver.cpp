#include "link/datagram/receiver.h"

#include <cassert>

namespace ibx::datagram {

Receiver::~Receiver() {
    chunks_.give_all(early_);
    if (joining_) chunks_.give(joining_);
}

Receiver::Outcome Receiver::take(const Header& header, Bytes payload, Frame& frame) noexcept {
    assert(is_sequenced(header.type));
    const uint32_t ahead = header.sequence - expected_;
    if (int32_t(ahead) >= int32_t{kMostInFlight}) return Outcome::outside_window;
    note_stamp(header.stamp);
    if (int32_t(ahead) < 0 || (held_ >> ahead & 1)) return Outcome::duplicate;
    return ahead == 0 ? take_in_turn(header.type, payload, frame) : hold(header, payload);
}

Receiver::Outcome Receiver::take_due(Frame& frame) noexcept {
    assert(has_due() && early_->sequence == expected_);
    const Outcome outcome = take_in_turn(early_->type, {early_->data(), early_->size}, frame);
    if (outcome <= Outcome::taken) chunks_.spend(std::exchange(early_, early_->next));
    return outcome;
}

Receiver::Outcome Receiver::take_in_turn(PacketType type, Bytes payload, Frame& frame) noexcept {
    if (type == PacketType::part && !joining_) {
        joining_ = chunks_.take(longest_frame_);
        if (!joining_) return Outcome::no_memory;
        joining_->size = 0;
    }
    if (payload.size() + (joining_ ? joining_->size : 0) > longest_frame_) return Outcome::too_long;
    ++expected_;
    held_ >>= 1;
    frame = {payload, type};
    if (!joining_) return Outcome::frame;

    std::ranges::copy(payload, joining_->data() + joining_->size);
    joining_->size += payload.size();
    if (type == PacketType::part) return Outcome::taken;
    frame.bytes = {joining_->data(), joining_->size};
    chunks_.spend(std::exchange(joining_, nullptr));
    return Outcome::frame;
}

Receiver::Outcome Receiver::hold(const Header& header, Bytes payload) noexcept {
    Chunk* const packet = chunks_.take(payload.size());
    if (!packet) return Outcome::no_memory;
    packet->sequence = header.sequence;
    packet->size = payload.size();
    packet->type = header.type;
    std::ranges::copy(payload, packet->data());

    Chunk** place = &early_;
    while (*place && is_after(header.sequence, (*place)->sequence)) place = &(*place)->next;
    packet->next = std::exchange(*place, packet);
    held_ |= uint64_t{1} << (header.sequence - expected_);
    return Outcome::taken;
}

} // namespace ibx::datagram
