#include "harness/pattern.h"

#include <algorithm>
#include <cstring>

namespace ibx::test {
namespace {

constexpr size_t kGap = 24;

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

size_t first_difference(View bytes, uint64_t seed) {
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

void fill(Buffer buffer, uint64_t seed) {
    for (size_t position = 0; position < buffer.size();) {
        const View run = run_at(position, buffer.size(), seed);
        std::memcpy(buffer.data() + position, run.data(), run.size());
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
    return bytes.empty() ||
           (bytes[0] == kBlank && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

Scattered::Scattered(size_t size, size_t pieces) : storage_(blank(size + (pieces + 1) * kGap)) {
    const auto boundary = [&](size_t piece) { return size * piece * (piece + 1) / (pieces * (pieces + 1)); };
    for (size_t piece = 0; piece < pieces; ++piece)
        pieces_.push_back(
            {&storage_[boundary(piece) + (piece + 1) * kGap], boundary(piece + 1) - boundary(piece)});
}

Scattered::Scattered(View contents, size_t pieces) : Scattered(contents.size(), pieces) {
    for (const iovec& piece : pieces_) {
        std::copy_n(contents.data(), piece.iov_len, static_cast<uint8_t*>(piece.iov_base));
        contents = contents.subspan(piece.iov_len);
    }
}

Bytes Scattered::gather(Where where) const {
    Bytes joined;
    for (const iovec& piece : pieces_) {
        const auto* start = static_cast<const uint8_t*>(piece.iov_base);
        require(is_blank({start - kGap, kGap}) && is_blank({start + piece.iov_len, kGap}),
                "nothing is written outside the iovecs", where);
        joined.insert(joined.end(), start, start + piece.iov_len);
    }
    return joined;
}

} // namespace ibx::test
