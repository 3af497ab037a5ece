#include "cuda/driver.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "cuda/stream.h"

namespace ibx::cuda::model {
namespace {

constexpr int kDriverVersion = 12080;
constexpr unsigned kPauseMicroseconds = 200;

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
bool initialised = false;
bool forked = false;
thread_local int capture_mode = 0;

// Another thread may hold the lock when the process forks.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
    pthread_mutex_init(&driver_lock, nullptr);
    forked = initialised;
});

bool would_break_capture(std::string_view call) {
    constexpr std::string_view kUnsafe[] = {
        "cuEventQuery", "cuEventSynchronize", "cuStreamSynchronize",   "cuMemAlloc_v2",
        "cuMemFree_v2", "cuMemHostAlloc",     "cuIpcOpenMemHandle_v2", "cuIpcCloseMemHandle"};
    return settings().capturing && capture_mode != kCaptureRelaxed && std::ranges::count(kUnsafe, call) > 0;
}

Result count_call(const char* call) {
    Scenario& now = scenario();
    ++now.counters.calls;
    const bool strikes =
        now.calls_until_failure > 0 && now.call_to_fail == call && --now.calls_until_failure == 0;
    return strikes ? now.call_error : kSuccess;
}

const char* text_of(Result result) {
    switch (result) {
        case kSuccess:
            return "no error";
        case error::kInvalidValue:
            return "invalid argument";
        case error::kOutOfMemory:
            return "out of memory";
        case error::kNotInitialized:
            return "initialization error";
        case error::kNoDevice:
            return "no CUDA-capable device is detected";
        case error::kInvalidDevice:
            return "invalid device ordinal";
        case error::kInvalidContext:
            return "invalid device context";
        case error::kMapFailed:
            return "mapping of buffer object failed";
        case error::kAlreadyMapped:
            return "resource already mapped";
        case error::kPeerAccessUnsupported:
            return "peer access is not supported between these two devices";
        case error::kInvalidHandle:
            return "invalid resource handle";
        case error::kNotFound:
            return "named symbol not found";
        case kErrorNotReady:
            return "device not ready";
        case error::kIllegalAddress:
            return "an illegal memory access was encountered";
        case error::kContextIsDestroyed:
            return "context is destroyed";
        case error::kLaunchFailed:
            return "unspecified launch failure";
        case error::kNotSupported:
            return "operation not supported";
        case error::kCaptureUnsupported:
            return "operation not permitted when stream is capturing";
        default:
            return nullptr;
    }
}

} // namespace

Scenario& scenario() {
    static auto* const instance = new Scenario(scenario_from_environment());
    return *instance;
}

Lock::Lock() {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
    pthread_mutex_lock(&driver_lock);
}

Lock::~Lock() {
    pthread_mutex_unlock(&driver_lock);
    pthread_setcancelstate(cancel_state_, nullptr);
}

void let_others_run() {
    pthread_mutex_unlock(&driver_lock);
    usleep(kPauseMicroseconds);
    pthread_mutex_lock(&driver_lock);
}

bool is_forked() { return forked; }

void note_gpu_work(const char* call) {
    if (!settings().forbid) return;
    ++counters().forbidden_calls;
    scenario().forbidden_call = call;
}

Result admit(const char* call) {
    if (forked) return error::kNotInitialized;
    if (const Result planned = count_call(call)) return planned;
    if (!initialised) return error::kNotInitialized;
    if (would_break_capture(call)) return error::kCaptureUnsupported;
    advance_default_streams();
    return kSuccess;
}

} // namespace ibx::cuda::model

namespace ibx::cuda {

using namespace model;

Result cuInit(unsigned flags) {
    const Lock lock;
    if (forked) return error::kNotInitialized;
    if (const Result planned = count_call(__func__)) return planned;
    if (flags != 0) return error::kInvalidValue;
    if (settings().devices == 0) return error::kNoDevice;
    initialised = true;
    return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
    return mode ? give(mode, std::exchange(capture_mode, *mode)) : error::kInvalidValue;
}

Result cuDriverGetVersion(int* version) { return give(version, kDriverVersion); }

Result cuGetErrorString(Result result, const char** text) {
    if (const Result refusal = give(text, text_of(result))) return refusal;
    return *text ? kSuccess : error::kInvalidValue;
}

} // namespace ibx::cuda
