// One of the two guests that `run` starts, and its end of the cable between them.
#pragma once

#include "harness/harness.h"

namespace ibx::test {

// 1 or 2. Fails anywhere but in such a guest, so that no real interface is ever impaired.
int host_number();

// Gives these bytes to the other host and waits for its own, through files and not through the cable.
Bytes swap_bytes(View own, Where where = {});

template <class Value>
Value swap_with_other_host(Value value, Where where = {}) {
    const Bytes other = swap_bytes({reinterpret_cast<const uint8_t*>(&value), sizeof value}, where);
    std::copy(other.begin(), other.end(), reinterpret_cast<uint8_t*>(&value));
    return value;
}

// Returns once both hosts have got here.
inline void meet(Where where = {}) { swap_with_other_host('!', where); }

// Passes what this host sends through netem, for a scope.
class Impairment {
public:
    explicit Impairment(const std::string& netem_options);
    Impairment(const Impairment&) = delete;
    ~Impairment();

    [[nodiscard]] uint64_t dropped_packets() const;
};

// One of Soft-RoCE's own counters.
uint64_t adapter_count(const std::string& name);

} // namespace ibx::test
