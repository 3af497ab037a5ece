// Both ends of a shared-memory lane, while the peer writes what it likes to the ring.

#include "link/shm/ring.h"

#include "input.h"

using namespace ibx;
using namespace ibx::shm;

namespace {

struct Memory {
    Ring ring;
    std::byte bulk[kLeastBulkBytes];
};

bool holds(const auto& object, const std::byte* frame, size_t size) {
    const auto* start = reinterpret_cast<const std::byte*>(&object);
    return frame >= start && frame + size <= start + sizeof object;
}

// A pair's frame lies with the side that splits or joins it.
void expect_inside(const Memory& lane, const auto& own, const std::byte* frame, size_t size) {
    fuzz::expect(
        holds(lane.ring.slots, frame, size) || holds(lane.bulk, frame, size) || holds(own, frame, size),
        "a frame lies inside its lane");
}

void write_frame(Memory& lane, RingWriter& writer, uint32_t size) {
    std::byte* frame = writer.reserve(size);
    if (!frame && writer.refresh()) frame = writer.reserve_widening(size);
    if (!frame) return;
    expect_inside(lane, writer, frame, size);
    writer.commit();
    fuzz::expect(writer.in_flight() <= writer.window(), "the window holds");
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static Memory lane;
    auto* const ring_bytes = reinterpret_cast<std::byte*>(&lane.ring);
    std::fill_n(ring_bytes, sizeof lane.ring, std::byte{});

    fuzz::Input input(data, size);
    size_t budget = kBulkBytes;
    RingReader reader;
    reader.attach({&lane.ring, lane.bulk, sizeof lane.bulk});
    JoinedFrame spare;
    RingWriter writer(budget);
    writer.attach({&lane.ring, lane.bulk, sizeof lane.bulk});
    writer.set_window(1 + input.take<uint8_t>() % kSlots);
    while (!input.empty()) {
        const auto action = input.take<uint8_t>() % 5;
        const std::byte* frame = nullptr;
        uint32_t frame_size = 0;
        if (action == 0) write_frame(lane, writer, 1 + input.take<uint16_t>() % kMaxFrame);
        if (action == 1 && !reader.empty() && reader.take(frame, frame_size, spare))
            expect_inside(lane, spare, frame, frame_size);
        if (action == 2) reader.release();
        if (action == 4 && writer.refresh() && writer.has_idle_bulk()) writer.ask_reader_to_free_bulk();
        if (action == 3) {
            const size_t line = input.take<uint8_t>() % (sizeof lane.ring / kCacheLine);
            const auto word = input.take<uint64_t>();
            std::memcpy(ring_bytes + line * kCacheLine, &word, sizeof word);
        }
    }
    return 0;
}
