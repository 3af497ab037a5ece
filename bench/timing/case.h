// A case runs in both processes at once; each plays its side of it.
#pragma once

#include <chrono>
#include <vector>

#include "timing/partner.h"
#include "transport/buffers.h"
#include "transport/mirror.h"

namespace ibx::bench {

using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

inline constexpr Tag kDataTag{1};
inline constexpr Tag kSignalTag{2};

// What one process brings to a case.
struct Side {
    Partner& partner;
    const TransportOptions& options;
    Buffers& buffers;
    const Mirror& mirror; // of those
    Transport& transport;
    Endpoint& endpoint; // connected to the partner's
};

struct Timing {
    Seconds elapsed;
    // A cache line's trip between the two CPUs. In a virtual machine it changes when the host moves them.
    Seconds distance_before;
    Seconds distance_after;
};

class Case {
public:
    // Fills `size` bytes of the source buffer with a pattern that no earlier case has used.
    Case(const Side& side, size_t size);
    Case(const Case&) = delete;
    Case& operator=(const Case&) = delete;
    virtual ~Case() = default;

    // Runs with a cleared sink. Empty if either side ended up with wrong data.
    std::optional<Timing> run_and_check(size_t iterations);
    // Leaves the shared endpoint as the case found it.
    virtual void finish() {}

    virtual size_t messages_per_iteration() const { return 1; }
    size_t message_size() const { return source_.size(); }

protected:
    virtual void run(size_t iterations) = 0;
    virtual Seconds timed_run(size_t iterations);
    virtual bool data_is_right() const { return sink_holds_partners_data(); }

    bool leading() const { return side_.partner.leading(); }
    bool sink_holds_partners_data() const;
    void send_signal() const { endpoint_.send(side_.buffers.signal_out(), kSignalTag); }
    void expect_signal() const { endpoint_.receive(side_.buffers.signal_in(), kSignalTag); }

    Side side_;
    Endpoint& endpoint_;
    Bytes source_;
    Bytes sink_;

private:
    uint64_t serial_;
};

enum class Figure { Latency, Rate, Bandwidth };

// A family of cases that differ in one number.
struct CaseKind {
    const char* name;
    Figure figure;
    Feature needs;
    std::unique_ptr<Case> (*make)(const Side& side, size_t argument);
    std::vector<size_t> arguments;
    bool arguments_are_sizes = true;
    size_t fixed_iterations = 0; // for a case whose untimed part dwarfs the timed one
    bool suits_gpus = false;
};

template <class Concrete, auto... kSettings>
std::unique_ptr<Case> make_case(const Side& side, size_t argument) {
    return std::make_unique<Concrete>(side, argument, kSettings...);
}

inline CaseKind also_on_gpus(CaseKind kind) {
    kind.suits_gpus = true;
    return kind;
}

std::vector<size_t> powers_of(size_t factor, size_t first);
// How many transfers of this size a bandwidth case keeps in flight.
size_t window_for(size_t size);

std::vector<CaseKind> latency_cases();
std::vector<CaseKind> stream_cases();
std::vector<CaseKind> one_sided_cases();

} // namespace ibx::bench
