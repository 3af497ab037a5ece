#include "harness/pattern.h"

#include "harness/gpu.h"

#include <algorithm>
#include <cstring>

namespace ibx::test {
namespace {

// A pattern repeats one block of noise, whose length is a prime so that no chunk size hides a shift.
constexpr size_t kPeriod = 65521;

const uint8_t* noise() {
    static const Bytes bytes = [] {
        Bytes made(kPeriod);
        uint64_t state = 1;
        for (uint8_t& byte : made) {
            state = state * 6364136223846793005 + 1442695040888963407;
            byte = static_cast<uint8_t>(state >> 56);
        }
        return made;
    }();
    return bytes.data();
}

// The longest run of the pattern, from `position` on and before `end`, that lies in one piece.
View run_at(size_t position, size_t end, uint64_t seed) {
    const size_t start = (position + seed % kPeriod * 4099) % kPeriod;
    return {noise() + start, std::min(end - position, kPeriod - start)};
}

// The bytes themselves if they are on the host, and otherwise a copy in `room`.
View readable(View bytes, Bytes& room) {
    if (DeviceBuffer::holding(bytes) == nullptr) return bytes;
    room = contents_of(bytes);
    return room;
}

size_t first_difference(View bytes, uint64_t seed) {
    Bytes room;
    bytes = readable(bytes, room);
    for (size_t position = 0; position < bytes.size();) {
        const View run = run_at(position, bytes.size(), seed);
        const uint8_t* actual = bytes.data() + position;
        if (std::memcmp(actual, run.data(), run.size()) != 0)
            return position + (std::mismatch(run.begin(), run.end(), actual).first - run.begin());
        position += run.size();
    }
    return bytes.size();
}

} // namespace

Bytes contents_of(View bytes) {
    const DeviceBuffer* holder = DeviceBuffer::holding(bytes);
    if (holder == nullptr) return {bytes.begin(), bytes.end()};
    return holder->download(bytes.data() - holder->data(), bytes.size());
}

void overwrite(Buffer buffer, View host_bytes) {
    require(host_bytes.size() <= buffer.size(), "the bytes fit their buffer");
    if (DeviceBuffer* holder = DeviceBuffer::holding(buffer))
        return holder->upload(host_bytes, buffer.data() - holder->data());
    std::ranges::copy(host_bytes, buffer.data());
}

void fill(Buffer buffer, uint64_t seed) {
    for (size_t position = 0; position < buffer.size();) {
        const View run = run_at(position, buffer.size(), seed);
        overwrite(buffer.subspan(position), run);
        position += run.size();
    }
}

Bytes pattern(size_t size, uint64_t seed) {
    Bytes bytes(size);
    fill(bytes, seed);
    return bytes;
}

bool has_pattern(View bytes, uint64_t seed) { return first_difference(bytes, seed) == bytes.size(); }

void check_pattern(View bytes, uint64_t seed, Where where) {
    const size_t position = first_difference(bytes, seed);
    if (position == bytes.size()) return;
    fail("byte " + std::to_string(position) + " of " + std::to_string(bytes.size()) +
             " differs from pattern " + std::to_string(seed),
         where);
}

Bytes blank(size_t size) {
    Bytes bytes(size, kBlank);
    return bytes;
}

bool is_blank(View bytes) {
    Bytes room;
    bytes = readable(bytes, room);
    return bytes.empty() ||
           (bytes[0] == kBlank && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

} // namespace ibx::test
