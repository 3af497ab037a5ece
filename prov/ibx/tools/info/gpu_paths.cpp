#include "info/gpu_paths.h"

#include <cstring>

#include "link/verbs/loopback.h"
#include "memory/gpu/gpu.h"
#include "memory/gpu/ipc.h"
#include "support/failure.h"
#include "support/runtime.h"

namespace ibx::info {
namespace {

constexpr char kBusRemedy[] = "turn off ACS and the IOMMU between the two";

GpuPath staged(std::string cause, std::string remedy = "") {
    return {"staged", std::move(cause), std::move(remedy)};
}

GpuPath unknown(const Failure& failure) { return {"unknown", failure.what()}; }

std::optional<GpuPath> staged_by_a_setting(const Settings& settings) {
    if (gpu::is_p2p_disabled()) return staged("FI_HMEM_DISABLE_P2P is set", "unset it");
    if (settings.rendezvous == RendezvousMode::copy) return staged("FI_IBX_RENDEZVOUS is copy", "unset it");
    return std::nullopt;
}

GpuPath try_exporting(int gpu) try {
    const gpu::TrialMemory memory(gpu);
    if (gpu::export_range(memory.data(), gpu::TrialMemory::kBytes)) return {"IPC"};
    return staged("the CUDA driver makes no IPC handles");
} catch (const Failure& failure) {
    return unknown(failure);
}

// A registration can succeed where the bus then drops or misroutes the adapter's requests.
std::string why_unreadable(verbs::Loopback& loopback, const gpu::Allocation& memory, uint32_t key) {
    const uint64_t written = random_bits();
    uint64_t seen = 0;
    gpu::copy(memory.start, &written, sizeof written, memory);
    try {
        loopback.load(std::as_writable_bytes(std::span(&seen, 1)), memory.start, key);
    } catch (const Failure& failure) {
        return failure.what();
    }
    return seen == written ? "" : "the adapter reads wrong bytes from the GPU";
}

// In the provider's order: a dmabuf first.
GpuPath try_registering(int gpu, const Port& port, const Settings& settings) {
    const auto adapter = std::make_shared<verbs::Adapter>(port, settings);
    if (adapter->is_iwarp()) return staged("ibx registers no GPU memory on iWARP");
    const gpu::TrialMemory trial(gpu);
    const gpu::Allocation memory = gpu::require(trial.data());
    const PageRange pages = PageRange::around(memory.start, memory.size);
    const UniqueFd dmabuf = gpu::export_dmabuf(memory, pages);

    GpuPath path{"dmabuf"};
    std::string refusal = "the CUDA driver makes no dmabuf";
    Registration registration;
    if (dmabuf) {
        const uint64_t offset = reinterpret_cast<uintptr_t>(memory.start) - pages.start;
        registration =
            adapter->pin_dmabuf(dmabuf.get(), offset, memory.start, memory.size, Access::local_write);
        refusal = concat("the adapter refuses a dmabuf (", std::strerror(registration.error()), ")");
    }
    if (!registration) {
        path = {"peer-memory module"};
        registration = {*adapter, memory.start, memory.size, Access::local_write};
    }
    if (!registration) {
        return staged(concat(refusal, ", and no peer-memory module registers the memory"),
                      "use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia_peermem");
    }
    verbs::Loopback loopback(adapter, settings);
    const std::string fault = why_unreadable(loopback, memory, registration.keys().local);
    return fault.empty() ? path : staged(fault, kBusRemedy);
}

} // namespace

std::vector<GpuPath> paths_to_gpus(int gpu, const Machine& machine) {
    const std::optional<GpuPath> by_setting = staged_by_a_setting(machine.settings);
    const GpuPath best = by_setting ? *by_setting : try_exporting(gpu);
    std::vector<GpuPath> paths(gpu::gpus().size(), best);
    for (size_t receiver = 0; receiver < paths.size(); ++receiver) {
        if (best.name == "IPC" && !gpu::can_access_peer(int(receiver), gpu))
            paths[receiver] = staged("the GPUs have no peer access", "see nvidia-smi topo -p2p r");
    }
    return paths;
}

GpuPath path_to_port(int gpu, const Port& port, const Machine& machine) {
    if (const std::optional<GpuPath> by_setting = staged_by_a_setting(machine.settings)) return *by_setting;
    if (!machine.wants_adapter())
        return staged("the proxy link registers no GPU memory", "unset FI_IBX_LINK");
    if (!gpu::gpus()[gpu].has_rdma) return staged("the GPU has no GPUDirect RDMA");
    try {
        return try_registering(gpu, port, machine.settings);
    } catch (const Failure& failure) {
        return unknown(failure);
    }
}

} // namespace ibx::info
