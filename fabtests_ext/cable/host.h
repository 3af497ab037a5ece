// One of the two guests that `run` starts, and its ends of the cables between them. Cable N joins
// their interfaces ethN, which carry the adapters rxeN.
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

// An endpoint, and its counterpart on the other host.
struct Side : Node {
    explicit Side(const Options& options = {}) : Node(options), peer(insert(swap_with_other_host(name()))) {}

    fi_addr_t peer;
};

// Passes what this host sends through netem, for a scope.
class Impairment {
public:
    explicit Impairment(const std::string& netem_options, int cable = 0);
    Impairment(const Impairment&) = delete;
    ~Impairment();

    [[nodiscard]] uint64_t dropped_packets() const;

private:
    void change(const std::string& netem_options) const;

    std::string interface_;
    uint64_t dropped_before_ = 0;
};

// Drops all that this host sends on a cable, for a scope. Its port stays up, and it forgets its neighbour.
struct Cut : Impairment {
    explicit Cut(int cable = 0);
};

// Takes the carrier from this host's end of a cable, for a scope, so that its port goes down.
class Unplugged {
public:
    explicit Unplugged(int cable);
    Unplugged(const Unplugged&) = delete;
    ~Unplugged();

private:
    int cable_;
};

// Soft-RoCE reports the removal at once, but keeps the adapter until every process has closed it.
void start_removing_adapter(int cable);
bool has_adapter(int cable);
void add_adapter(int cable);

// What the kernel has sent and received on a cable so far.
uint64_t bytes_on(int cable);

// One of Soft-RoCE's own counters.
uint64_t adapter_count(const std::string& name);

} // namespace ibx::test
