#include "link/shm/advisor.h"

#include "link/shm/layout.h"

namespace ibx::shm {
namespace {

// A writer that sends and receives by turns is caught receiving only some of the time.
constexpr uint8_t kNotesOfBusyWriter = 12;

// By a margin, so that the advice does not flutter.
bool is_clearly_less(unsigned cost, unsigned other_cost) { return cost + cost / 16 < other_cost; }

} // namespace

unsigned Advisor::Recent::least() const {
    unsigned least = paces_[0];
    for (const Pace pace : paces_) {
        if (pace != 0 && pace < least) least = pace;
    }
    return least;
}

void Advisor::note_frame(size_t length, size_t frame_size, Trial trial, Pace drain) {
    const bool is_long = length_class(frame_size) > 0;
    if (length_class(length) > 0 && !is_long) return; // a short last frame says little of its message
    Costs& costs = costs_[length_class(length)];
    Frames& tried = costs.frames[trial.stores == Stores::non_temporal];
    tried.fill.add(trial.fill);
    tried.drain.add(drain);

    Stores& advised = advice_.stores[is_long];
    const unsigned instead = costs.by(other(advised)).both();
    if (instead != 0 && is_clearly_less(instead, costs.by(advised).both())) advised = other(advised);
    weigh_zero_copy(length);
}

void Advisor::note_zero_copy(size_t length, Pace pace) {
    costs_[length_class(length)].zero_copy.add(pace);
    weigh_zero_copy(length);
}

void Advisor::note_writer(bool was_receiving) {
    if (was_receiving) {
        writer_busy_for_ = kNotesOfBusyWriter;
    } else if (writer_busy_for_ > 0) {
        --writer_busy_for_;
    }
}

void Advisor::weigh_zero_copy(size_t length) {
    const Costs& costs = costs_[length_class(length)];
    const Frames& frames = costs.by(advice_.stores_for(length));
    const unsigned zero_copy = costs.zero_copy.least();
    if (zero_copy == 0 || frames.both() == 0) return;

    // The two copies overlap but for one frame, unless the writer's core has messages of its own to take in.
    const unsigned shorter = std::min(frames.fill.least(), frames.drain.least());
    const size_t overlap = writer_busy_for_ > 0 || length <= kStreamFrame ? 0 : length - kStreamFrame;
    const unsigned by_frames = frames.both() - shorter * overlap / length;

    // A tie goes to frames, which free the sender sooner.
    advice_.zero_copy.set(length, advice_.zero_copy.holds(length) ? zero_copy < by_frames
                                                                  : is_clearly_less(zero_copy, by_frames));
    advice_.settled.set(length, std::max(zero_copy, by_frames) > 2 * std::min(zero_copy, by_frames));
}

} // namespace ibx::shm
