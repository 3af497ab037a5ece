// Controls the simulated CUDA driver of this process. Every function may be called from any thread.
#pragma once

#include <cstdint>

namespace ibx::cuda::model {

// Each is first read from IBX_SIM_CUDA_ and its name in capitals. A flag is 0 or 1.
struct Settings {
    unsigned devices = 2; // up to 8
    bool peer_access = true;
    bool ipc = true;      // handles can be made and opened
    bool ipc_open = true; // otherwise they are made and cannot be opened, as between containers
    bool dmabuf = true;
    bool dmabuf_import = true;   // the simulated adapter has ibv_reg_dmabuf_mr
    bool rdma = true;            // the device supports GPUDirect RDMA, which the peer-memory module needs
    bool peer_memory = true;     // that module is loaded, so ibv_reg_mr takes device addresses
    bool writes_ordered = false; // otherwise the GPU sees what an adapter wrote only after a flush
    bool host_can_flush = true;
    // A copy is due after this many queries of its stream's events, or this much real time.
    unsigned copy_queries = 4;
    unsigned copy_microseconds = 30;
    // Stream, event and flush calls and cuMemcpyAsync still work, but count as forbidden. Synchronizing the
    // default stream does not, so a test can fill and check its buffers.
    bool forbid = false;
    // A graph is being captured in the global mode, so only threads in the relaxed mode may wait or allocate.
    bool capturing = false;
};

struct Counters {
    uint64_t calls;
    uint64_t forbidden_calls;
    uint64_t copies; // by cuMemcpyAsync, so not those that fill and check a test's buffers
    uint64_t copied_bytes;
    uint64_t device_to_device_copies;
    uint64_t pageable_copies;
    uint64_t ipc_opens; // that made a mapping
    uint64_t dmabufs;
    uint64_t flushes;
    uint64_t dmabuf_registrations;
    uint64_t peer_memory_registrations;
    uint64_t bytes_from_adapters;
    uint64_t bytes_to_adapters;
};

struct LiveObjects {
    uint64_t ipc_mappings;
    uint64_t pinned_bytes;
    uint64_t streams;
    uint64_t events;
    uint64_t queued_copies;
    uint64_t registrations;
};

// A copy that fails moves nothing.
enum class Failure {
    at_call,  // cuMemcpyAsync gives CUDA_ERROR_LAUNCH_FAILED
    at_event, // the stream's next event or synchronization gives it, and later copies work
    for_good, // from then on every call in its context gives it, as after a real fault of a GPU
};

enum class Hold {
    nothing,
    non_blocking_streams, // a stuck GPU, on which a test can still fill and check its buffers
    default_streams,      // and blocking ones, as behind a kernel that does not end
};

class Control {
public:
    virtual Settings settings() = 0;
    virtual void configure(const Settings& settings) = 0;
    virtual Counters counters() = 0;
    virtual LiveObjects live_objects() = 0;
    // The name of the latest forbidden call, or "".
    virtual const char* forbidden_call() = 0;

    // Fails the nth cuMemcpyAsync from now; 1 is the next. IBX_SIM_CUDA_FAIL_COPY=N does so at the event.
    virtual void fail_copy(uint64_t nth, Failure failure) = 0;
    // The nth call of this name from now does nothing and gives `error`.
    virtual void fail_call(uint64_t nth, const char* name, int error) = 0;
    // Nothing in a held stream ends, and synchronizing it blocks until another thread lets go.
    virtual void hold(Hold what) = 0;
    // Goes back to the environment's settings, with no counts, faults or hold. Objects stay.
    virtual void reset() = 0;

protected:
    ~Control() = default;
};

// A real driver lacks this symbol.
extern "C" Control* ibx_sim_cuda_control();

} // namespace ibx::cuda::model
