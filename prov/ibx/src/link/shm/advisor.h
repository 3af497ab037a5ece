#pragma once

#include <array>

#include "link/shm/advice.h"

// The reader's part in choosing how to copy. Frames take two copies, one on each core. The kernel's copy is
// one, on the reader's core, and costs more for each byte. The advisor weighs what each has lately taken.
namespace ibx::shm {

class Advisor {
public:
    // `length` is that of the whole message.
    void note_frame(size_t length, size_t frame_size, Trial trial, Pace drain);
    void note_zero_copy(size_t length, Pace pace);
    // Whether the writer's process was itself taking in long messages during such a copy.
    void note_writer(bool was_receiving);

    // Its `can_read` is for the caller to fill in.
    Advice advice() const { return advice_; }

private:
    // An interrupt or a page fault can only make a copy slower, so the least of a few counts.
    class Recent {
    public:
        void add(Pace pace) { paces_ = {pace, paces_[0], paces_[1]}; }
        unsigned least() const;

    private:
        std::array<Pace, 3> paces_{};
    };

    struct Frames {
        unsigned both() const { return fill.least() + drain.least(); }

        Recent fill;
        Recent drain;
    };

    struct Costs {
        const Frames& by(Stores stores) const { return frames[static_cast<size_t>(stores)]; }

        Frames frames[2];
        Recent zero_copy;
    };

    void weigh_zero_copy(size_t length);

    std::array<Costs, kLengthClasses> costs_;
    Advice advice_{};
    uint8_t writer_busy_for_ = 0; // more notes
};

} // namespace ibx::shm
