#include "ofi/gpu_options.h"

namespace ibx::ofi {
namespace {

// By number, since ibx is built against older headers.
constexpr int kCudaPermittedOption = 10;         // 1.18
constexpr int kSharedMemoryPermittedOption = 11; // 1.21

bool is_gpu_option(const Ep& ep, int name) {
    return name == kSharedMemoryPermittedOption ||
           (ep.has_gpus && (name == FI_OPT_FI_HMEM_P2P || name == kCudaPermittedOption));
}

// A promise that the adapter alone will do is made only once it has been seen to.
void require_gpu_direct(const Ep& ep, const gpu::Policy& policy) try {
    gpu::Registrations* const registrations = ep.core->peers.regions.gpu_registrations();
    require(policy.p2p != FI_HMEM_P2P_DISABLED && !gpu::is_p2p_disabled(),
            "peer-to-peer transfers are disabled");
    require(registrations, "the domain has no adapter of its own");
    registrations->try_out();
} catch (const Failure& failure) {
    fail(FI_EOPNOTSUPP, "GPU memory cannot move by the adapter alone: ", failure.what());
}

void set_policy(Ep& ep, const gpu::Policy& policy) {
    const KeyMode& mode = ep.core->peers.regions.mode();
    require(policy.may_call_driver || (mode.gpus_need_descriptors && mode.pinned),
            "without CUDA calls, GPU buffers must be registered; offer FI_MR_HMEM and FI_MR_ALLOCATED",
            FI_EOPNOTSUPP);
    if (!policy.may_call_driver || policy.p2p == FI_HMEM_P2P_REQUIRED) require_gpu_direct(ep, policy);
    if (!policy.may_call_driver) ep.core->peers.regions.gpu_registrations()->avoid_driver_calls();
    ep.core->peers.gpu.policy = policy;
    if (gpu::is_p2p_disabled()) ep.core->peers.gpu.policy.p2p = FI_HMEM_P2P_DISABLED;
}

void permit_shared_memory(Ep& ep, bool permitted) {
    const auto is_local = [](const Device& device) { return device.traits.is_local; };
    require(permitted || !std::ranges::all_of(ep.domain->core.devices, is_local),
            "the domain has no adapter, so it has only shared memory", FI_EOPNOTSUPP);
    require(permitted || (ep.fid.fclass == FI_CLASS_EP && ep.request == RequestId::none),
            "a listener that it does not own has settled the endpoint's links; set FI_IBX_LINK=verbs instead",
            FI_EOPNOTSUPP);
    ep.core->peers.may_use_shared_memory = permitted;
}

} // namespace

int get_gpu_option(const Ep& ep, int name, void* value, size_t* size) {
    if (!is_gpu_option(ep, name)) return -FI_ENOPROTOOPT;
    const PeerTable& peers = ep.core->peers;
    if (name == FI_OPT_FI_HMEM_P2P) return copy_out(&peers.gpu.policy.p2p, sizeof(int), value, size);
    const bool permitted =
        name == kCudaPermittedOption ? peers.gpu.policy.may_call_driver : peers.may_use_shared_memory;
    return copy_out(&permitted, sizeof permitted, value, size);
}

int set_gpu_option(Ep& ep, int name, const void* value, size_t size) {
    if (!is_gpu_option(ep, name)) return -FI_ENOPROTOOPT;
    require(!ep.enabled, "set that option before fi_enable", FI_EOPBADSTATE);
    gpu::Policy policy = ep.core->peers.gpu.policy;
    if (name == FI_OPT_FI_HMEM_P2P) {
        require(value && size == sizeof(int), "that option is an int");
        policy.p2p = *static_cast<const int*>(value);
        require(policy.p2p >= FI_HMEM_P2P_ENABLED && policy.p2p <= FI_HMEM_P2P_DISABLED,
                "that option is one of the FI_HMEM_P2P values");
        set_policy(ep, policy);
        return 0;
    }
    require(value && size == sizeof(bool), "that option is a bool");
    const bool permitted = *static_cast<const unsigned char*>(value) != 0;
    if (name == kCudaPermittedOption) {
        set_policy(ep, {policy.p2p, permitted});
    } else {
        permit_shared_memory(ep, permitted);
    }
    return 0;
}

} // namespace ibx::ofi
