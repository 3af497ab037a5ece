#pragma once

#include <cstdint>
#include <optional>

// The states of a peer, and every step between them. docs/protocol.md has them as a diagram.
namespace ibx {

enum class PeerState : uint8_t {
    idle,
    dialling,    // this side's request is out
    backing_off, // between two attempts
    accepting,   // the peer's request is answered, and the link is not up yet
    connected,
    leaving, // both sides have agreed to disconnect, and the link is draining
    ended,   // FI_EP_MSG only, which never reconnects
};

enum class PeerEvent : uint8_t {
    dial,
    back_off,
    accept,
    link_up,
    agree_to_disconnect,
    hang_up,
    hang_up_for_good
};

// Nothing if that event cannot happen in that state.
constexpr std::optional<PeerState> next_state(PeerState state, PeerEvent event) {
    using enum PeerState;
    const auto from = [state](auto... allowed) { return ((state == allowed) || ...); };
    if (event == PeerEvent::dial && from(idle, dialling, backing_off)) return dialling;
    if (event == PeerEvent::back_off && from(idle, dialling, backing_off, accepting)) return backing_off;
    if (event == PeerEvent::accept && from(idle)) return accepting;
    if (event == PeerEvent::link_up && from(dialling, accepting)) return connected;
    if (event == PeerEvent::agree_to_disconnect && from(connected, leaving)) return leaving;
    if (event == PeerEvent::hang_up && !from(ended)) return idle;
    if (event == PeerEvent::hang_up_for_good) return ended;
    return std::nullopt;
}

} // namespace ibx
