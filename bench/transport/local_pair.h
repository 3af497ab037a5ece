// Helpers for two endpoints that one thread drives.
#pragma once

#include "transport/buffers.h"

namespace ibx::bench {

template <class Condition>
void progress_both_until(Endpoint& one, Endpoint& other, Condition done) {
    one.progress_until([&] {
        if (done()) return true;
        other.progress();
        return false;
    });
}

inline bool is_idle(const Endpoint& endpoint) {
    return endpoint.pending_receives() == 0 && endpoint.pending_transmits() == 0;
}

inline void pass_message(Endpoint& sender, Bytes message, Endpoint& receiver, Bytes buffer) {
    receiver.receive(buffer, Tag{});
    progress_both_until(sender, receiver, [&] { return sender.try_send(message, Tag{}, SendMode::Fastest); });
    progress_both_until(sender, receiver, [&] { return is_idle(sender) && is_idle(receiver); });
}

// Libraries connect on demand, so this passes a message each way.
inline void introduce(Endpoint& one, const Buffers& ones, Endpoint& other, const Buffers& others) {
    one.connect(other.address());
    other.connect(one.address());
    pass_message(one, ones.signal_out(), other, others.signal_in());
    pass_message(other, others.signal_out(), one, ones.signal_in());
}

} // namespace ibx::bench
