#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "link/link.h"
#include "support/failure.h"

namespace ibx::fuzz {

// A fuzzer's bytes, dealt out from the front. Past the end it gives zeros.
class Input {
public:
    Input(const uint8_t* data, size_t size) : rest_(std::as_bytes(std::span(data, size))) {}

    Bytes take_bytes(size_t size) {
        const Bytes taken = rest_.first(std::min(size, rest_.size()));
        rest_ = rest_.subspan(taken.size());
        return taken;
    }

    template <typename Value>
    Value take() {
        Value value{};
        const Bytes bytes = take_bytes(sizeof value);
        std::copy(bytes.begin(), bytes.end(), reinterpret_cast<std::byte*>(&value));
        return value;
    }

    Bytes rest() const { return rest_; }
    bool empty() const { return rest_.empty(); }

private:
    Bytes rest_;
};

inline void expect(bool holds, const char* what) {
    if (holds) return;
    std::printf("broken promise: %s\n", what);
    std::fflush(stdout);
    std::abort();
}

// A parser may refuse its input with a Failure, and in no other way.
void parse_or_refuse(auto parse) {
    try {
        parse();
    } catch (const Failure& failure) {
        expect(failure.code() > 0 && *failure.what(), "a refusal has a code and a reason");
    }
}

} // namespace ibx::fuzz
