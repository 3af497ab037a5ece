#include "cuda/control.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "cuda/context.h"

namespace ibx::cuda::model {
namespace {

template <typename Number>
void read_variable(const char* suffix, Number& number, uint64_t most = std::numeric_limits<Number>::max()) {
    const std::string name = std::string("IBX_SIM_CUDA_") + suffix;
    const char* text = std::getenv(name.c_str());
    if (!text) return;
    uint64_t parsed = 0;
    const auto [end, problem] = std::from_chars(text, text + std::strlen(text), parsed);
    if (problem != std::errc{} || *end != '\0' || parsed > most) {
        std::fprintf(stderr, "simulated CUDA driver: %s must be from 0 to %lu\n", name.c_str(), most);
        std::abort();
    }
    number = static_cast<Number>(parsed);
}

class Panel final : public Control {
    Settings settings() override {
        const Lock lock;
        return scenario().settings;
    }

    void configure(const Settings& settings) override {
        const Lock lock;
        scenario().settings = settings;
        scenario().settings.devices = std::min(settings.devices, kMostDevices);
    }

    Counters counters() override {
        const Lock lock;
        return scenario().counters;
    }

    LiveObjects live_objects() override {
        const Lock lock;
        return live();
    }

    const char* forbidden_call() override {
        const Lock lock;
        return scenario().forbidden_call;
    }

    void fail_copy(uint64_t nth, Failure failure) override {
        const Lock lock;
        scenario().copies_until_failure = nth;
        scenario().copy_failure = failure;
    }

    void fail_call(uint64_t nth, const char* name, int error) override {
        const Lock lock;
        scenario().calls_until_failure = nth;
        scenario().call_to_fail = name;
        scenario().call_error = error;
    }

    void hold(Hold what) override {
        const Lock lock;
        scenario().hold = what;
    }

    void reset() override {
        const Lock lock;
        scenario() = scenario_from_environment();
        for (ContextObject& context : every_context()) context.fault = kSuccess;
    }
};

} // namespace

Scenario scenario_from_environment() {
    Scenario fresh;
    Settings& chosen = fresh.settings;
    read_variable("DEVICES", chosen.devices, kMostDevices);
    read_variable("PEER_ACCESS", chosen.peer_access);
    read_variable("IPC", chosen.ipc);
    read_variable("IPC_OPEN", chosen.ipc_open);
    read_variable("DMABUF", chosen.dmabuf);
    read_variable("DMABUF_IMPORT", chosen.dmabuf_import);
    read_variable("RDMA", chosen.rdma);
    read_variable("PEER_MEMORY", chosen.peer_memory);
    read_variable("WRITES_ORDERED", chosen.writes_ordered);
    read_variable("HOST_CAN_FLUSH", chosen.host_can_flush);
    read_variable("COPY_QUERIES", chosen.copy_queries);
    read_variable("COPY_MICROSECONDS", chosen.copy_microseconds);
    read_variable("FORBID", chosen.forbid);
    read_variable("CAPTURING", chosen.capturing);
    read_variable("FAIL_COPY", fresh.copies_until_failure);
    return fresh;
}

Control* ibx_sim_cuda_control() { return &lasting<Panel>(); }

} // namespace ibx::cuda::model
