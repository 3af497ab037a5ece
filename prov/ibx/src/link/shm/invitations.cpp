#include "link/shm/invitations.h"

namespace ibx::shm {

void Invitations::invite_if_idle(ControlChannel& connection) noexcept {
    if (invited_.empty()) invite_in_turn(connection);
}

void Invitations::note_accept(ControlChannel& connection) noexcept {
    ++burst_;
    invite_in_turn(connection);
}

void Invitations::invite_in_turn(ControlChannel& connection) noexcept {
    if (Queue::holds(connection)) return;
    if (now() > last_invitation_ + timeout_ + kBurstGap) {
        timeout_ = kFirstTimeout;
        burst_ = 0;
    }
    waiting_.push_back(connection);
    invite_waiting();
}

void Invitations::finish(ControlChannel& connection) noexcept {
    Queue::remove(connection);
    invite_waiting();
}

// When n processes all connect to each other, n²/2 connections share the user's allowance of descriptors in
// flight, and an invitation takes up to two. A link's share grows with the connects that it makes, so that
// one with many does not finish last.
size_t Invitations::most_at_once() const noexcept {
    constexpr size_t kTurnsOfAll = 384, kLeastTurns = 2;
    constexpr size_t kLeastProcesses = 128; // a smaller job may not be its user's only one
    const size_t processes = std::max(table_.size(), kLeastProcesses);
    return std::max(kTurnsOfAll * std::min(burst_, processes) / (processes * processes / 2), kLeastTurns);
}

void Invitations::invite_waiting() noexcept {
    while (!waiting_.empty() && invited_.size() < most_at_once()) {
        invited_.push_back(waiting_.pop_front());
        invited_.back().send_control(Handshake::Kind::invite);
        last_invitation_ = now();
    }
}

// The peers in the queue may have been stopped too, so all must answer anew. Those that are only slow get
// twice as long next time.
TimePoint Invitations::expire(TimePoint now) noexcept {
    if (waiting_.empty()) return kNever;
    if (now < last_invitation_ + timeout_) return last_invitation_ + timeout_;
    for (Queue* queue : {&invited_, &waiting_}) {
        while (!queue->empty()) queue->pop_front().send_control(Handshake::Kind::withdraw);
    }
    timeout_ *= 2;
    return kNever;
}

} // namespace ibx::shm
