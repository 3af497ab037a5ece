// What all parts of the simulated CUDA driver share: its lock, its settings, and the checks on each call.
#pragma once

#include <string>

#include "cuda/api.h"
#include "cuda/control.h"

namespace ibx::cuda::model {

constexpr unsigned kMostDevices = 8;

// What Control::reset() starts afresh.
struct Scenario {
    Settings settings;
    Counters counters{};
    const char* forbidden_call = "";
    uint64_t copies_until_failure = 0;
    Failure copy_failure = Failure::at_event;
    uint64_t calls_until_failure = 0;
    std::string call_to_fail;
    Result call_error = kSuccess;
    Hold hold = Hold::nothing;
};

Scenario scenario_from_environment();

// State that must outlive static destructors, since providers clean up after those.
template <typename T>
T& lasting() {
    static T* const instance = new T{};
    return *instance;
}

Scenario& scenario();
inline const Settings& settings() { return scenario().settings; }
inline Counters& counters() { return scenario().counters; }
inline LiveObjects& live() { return lasting<LiveObjects>(); }

// Holds the one lock. The thread cannot be cancelled meanwhile.
class Lock {
public:
    Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

private:
    int cancel_state_ = 0;
};

// Releases the lock for a moment.
void let_others_run();

// This process was forked from one that had called cuInit, so it can never use the driver.
bool is_forked();
inline bool is_device(Device device) { return unsigned(device) < settings().devices; }
// Notes a call that Settings::forbid is about.
void note_gpu_work(const char* call);

// Counts a call, and gives the error that it ends with before it begins.
Result admit(const char* call);

template <typename Body>
Result serve(const char* call, Body body) {
    const Lock lock;
    if (const Result refusal = admit(call)) return refusal;
    return body();
}

// Stores a call's answer.
template <typename T, typename Value>
Result give(T* place, Value answer) {
    if (!place) return error::kInvalidValue;
    *place = answer;
    return kSuccess;
}

} // namespace ibx::cuda::model
