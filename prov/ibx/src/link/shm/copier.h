#pragma once

#include <array>

#include "link/shm/advice.h"
#include "support/runtime.h"

// The writer's part in choosing how to copy. It follows the reader's advice, but now and then tries the other
// way, since threads move and programs change what they do.
namespace ibx::shm {

Pace pace_of(Duration time, size_t bytes);

class Copier {
public:
    // Copies payload into a long frame. The trial is for that frame's slot, and its pace is 0 unless the copy
    // was timed.
    Trial fill(std::byte* to, const std::byte* from, size_t size, Advice advice) noexcept;

    // Asked once for each message that could go either way.
    bool chooses_zero_copy(size_t length, Advice advice) noexcept;

private:
    // A prime, so that no pattern of messages escapes the trials.
    static constexpr uint8_t kFillsPerRound = 251;
    static constexpr uint8_t kTrialsPerRound = 2;

    Stores last_tried_ = Stores::non_temporal;
    uint8_t fills_left_ = kFillsPerRound / 8; // of this round, whose last ones are trials
    std::array<uint16_t, kLengthClasses> messages_{};
};

} // namespace ibx::shm
