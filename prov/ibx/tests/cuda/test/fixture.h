// The simulated driver, started, with device 0 current and copies that only queries bring to an end.
#pragma once

#include "harness/gpu.h"
#include "harness/harness.h"

namespace ibx::cuda::model {

using namespace ibx::test;

inline Control& control() { return *ibx_sim_cuda_control(); }

template <typename Value>
void change(Value Settings::*setting, std::type_identity_t<Value> value) {
    Settings settings = control().settings();
    settings.*setting = value;
    control().configure(settings);
}

template <typename Value>
Value attribute(PointerAttribute which, Pointer pointer) {
    Value value{};
    void* place = &value;
    check_cuda(cuPointerGetAttributes(1, &which, &place, pointer));
    return value;
}

inline Pointer pointer_to(const void* memory) { return reinterpret_cast<Pointer>(memory); }

struct Gpu {
    Gpu() {
        control().reset();
        change(&Settings::copy_microseconds, ~0U);
        check_cuda(cuStreamCreate(&stream, kStreamNonBlocking));
        check_cuda(cuEventCreate(&event, kEventWithoutTiming));
    }
    Gpu(const Gpu&) = delete;
    ~Gpu() {
        control().reset();
        cuEventDestroy_v2(event);
        cuStreamDestroy_v2(stream);
    }

    // What the event behind the stream's work ends with.
    [[nodiscard]] Result await() const {
        Result result = cuEventRecord(event, stream);
        if (result != kSuccess) return result;
        wait_until("the event ends", [&] { return (result = cuEventQuery(event)) != kErrorNotReady; });
        return result;
    }

    [[nodiscard]] Result copy(const DeviceBuffer& to, const DeviceBuffer& from) const {
        return cuMemcpyAsync(to.pointer(), from.pointer(), from.size(), stream);
    }

    OnDevice scope;
    Stream stream = nullptr;
    Event event = nullptr;
};

} // namespace ibx::cuda::model
