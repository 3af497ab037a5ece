// The endpoint options that say how GPU memory may move.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

constexpr Options kNotEnabled{.more_caps = FI_HMEM, .mr_mode = kProviderKeys | FI_MR_HMEM, .enable = false};

Preparation with_p2p(int mode) {
    return [mode](Node& node) { check(set_option(node, FI_OPT_FI_HMEM_P2P, mode)); };
}

uint64_t peer_to_peer_bytes(const Ends& ends) {
    return ends.total("gpu_ipc_bytes") + ends.total("gpu_rdma_bytes");
}

void expect_no_adapter_alone(Options options = kNotEnabled) {
    Node node(options);
    EXPECT_EQ(set_option<int>(node, FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_REQUIRED), -FI_EOPNOTSUPP);
    EXPECT_EQ(set_option(node, kCudaPermitted, false), -FI_EOPNOTSUPP);
    EXPECT_NE(get_option<int>(node, FI_OPT_FI_HMEM_P2P), FI_HMEM_P2P_REQUIRED);
    EXPECT_TRUE(get_option<bool>(node, kCudaPermitted));
}

using GpuOptions = NeedsGpu;

TEST_F(GpuOptions, AWrongSizeValueOrMomentChangesNothing) {
    Node node(kNotEnabled);
    fid* handle = &node.ep()->fid;
    EXPECT_EQ(set_option(node, FI_OPT_FI_HMEM_P2P, size_t{FI_HMEM_P2P_DISABLED}), -FI_EINVAL);
    EXPECT_EQ(set_option(node, FI_OPT_FI_HMEM_P2P, true), -FI_EINVAL);
    for (const int value : {-1, FI_HMEM_P2P_DISABLED + 1})
        EXPECT_EQ(set_option(node, FI_OPT_FI_HMEM_P2P, value), -FI_EINVAL);
    for (const int name : {int(FI_OPT_FI_HMEM_P2P), kCudaPermitted, kSharedMemoryPermitted}) {
        const size_t right_size = name == FI_OPT_FI_HMEM_P2P ? sizeof(int) : sizeof(bool);
        int value = 0;
        size_t size = 0;
        EXPECT_EQ(fi_setopt(handle, FI_OPT_ENDPOINT, name, &value, 2), -FI_EINVAL);
        EXPECT_EQ(fi_setopt(handle, FI_OPT_ENDPOINT, name, nullptr, right_size), -FI_EINVAL);
        EXPECT_EQ(fi_setopt(handle, FI_OPT_ENDPOINT + 1, name, &value, right_size), -FI_ENOPROTOOPT);
        EXPECT_EQ(fi_getopt(handle, FI_OPT_ENDPOINT, name, &value, &size), -FI_ETOOSMALL);
        EXPECT_EQ(size, right_size);
    }
    check(fi_enable(node.ep()));
    EXPECT_EQ(set_option<int>(node, FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_DISABLED), -FI_EOPBADSTATE);
    EXPECT_EQ(set_option(node, kCudaPermitted, false), -FI_EOPBADSTATE);
    EXPECT_EQ(set_option(node, kSharedMemoryPermitted, false), -FI_EOPBADSTATE);
    EXPECT_EQ(get_option<int>(node, FI_OPT_FI_HMEM_P2P), FI_HMEM_P2P_ENABLED);
    EXPECT_TRUE(get_option<bool>(node, kCudaPermitted));
    EXPECT_TRUE(get_option<bool>(node, kSharedMemoryPermitted));
}

TEST_F(GpuOptions, EnabledAndPreferredGoPeerToPeer) {
    for (const int mode : {FI_HMEM_P2P_ENABLED, FI_HMEM_P2P_PREFERRED}) {
        Ends ends(kWithDescriptors, with_p2p(mode));
        EXPECT_EQ(get_option<int>(ends.a, FI_OPT_FI_HMEM_P2P), mode);
        move_every_way(ends);
        if (on_shm() || has_modelled_gpudirect()) {
            EXPECT_GE(peer_to_peer_bytes(ends), 4 * kLarge);
        }
    }
}

void expect_all_staged(Ends& ends) {
    move_every_way(ends);
    EXPECT_EQ(get_option<int>(ends.b, FI_OPT_FI_HMEM_P2P), FI_HMEM_P2P_DISABLED);
    EXPECT_EQ(ends.b.statistic("gpu_ipc_bytes") + ends.b.statistic("gpu_rdma_bytes"), 0U);
    EXPECT_GE(ends.b.statistic("gpu_staged_bytes"), 4 * kLarge);
}

TEST_F(GpuOptions, DisabledOnOneSideStagesAllOfThatSide) {
    bool is_second = false;
    Ends ends(kWithDescriptors, [&](Node& node) {
        if (std::exchange(is_second, true)) with_p2p(FI_HMEM_P2P_DISABLED)(node);
    });
    expect_all_staged(ends);
    EXPECT_EQ(ends.a.statistic("one_sided_ops"), 0U);
}

TEST_F(GpuOptions, TheEnvironmentOverridesThem) {
    const Setting disabled("FI_HMEM_DISABLE_P2P", "1");
    expect_no_adapter_alone();
    for (const Preparation& prepare : {Preparation(), with_p2p(FI_HMEM_P2P_PREFERRED)}) {
        Ends ends(kWithDescriptors, prepare);
        expect_all_staged(ends);
        EXPECT_EQ(peer_to_peer_bytes(ends), 0U);
    }
    const Setting garbage("FI_HMEM_DISABLE_P2P", "perhaps");
    const LogCapture log;
    EXPECT_ANY_THROW(Node{kWithDescriptors});
    EXPECT_FALSE(log.lines_with("FI_HMEM_DISABLE_P2P").empty());
}

using GpuOptionsOnShm = NeedsGpu;

TEST_F(GpuOptionsOnShm, WhatNeedsAnAdapterIsRefused) {
    expect_no_adapter_alone();
    Node node(kNotEnabled);
    EXPECT_EQ(set_option(node, kSharedMemoryPermitted, false), -FI_EOPNOTSUPP);
    EXPECT_EQ(set_option(node, kSharedMemoryPermitted, true), 0);
    EXPECT_EQ(set_option(node, kCudaPermitted, true), 0);
}

using GpuOptionsOnVerbs = NeedsGpuDirect;

TEST_F(GpuOptionsOnVerbs, WithoutGpudirectWhatNeedsItIsRefused) {
    for (const Environment& lack :
         {Environment{{"IBX_SIM_CUDA_DMABUF", "0"}, {"IBX_SIM_CUDA_PEER_MEMORY", "0"}},
          Environment{{"IBX_SIM_CUDA_RDMA", "0"}}, Environment{{"IBX_SIM", "iwarp"}}})
        in_fresh_process(lack, [] { expect_no_adapter_alone(); });
}

TEST_F(GpuOptionsOnVerbs, ForbiddingCudaNeedsRegisteredBuffersAndPeerToPeer) {
    for (const int mode : {kProviderKeys, int(FI_MR_HMEM)}) {
        Node node(Options{.more_caps = FI_HMEM, .mr_mode = mode, .enable = false});
        EXPECT_EQ(set_option(node, kCudaPermitted, false), -FI_EOPNOTSUPP);
    }
    Node staging(kNotEnabled), forbidding(kNotEnabled);
    with_p2p(FI_HMEM_P2P_DISABLED)(staging);
    EXPECT_EQ(set_option(staging, kCudaPermitted, false), -FI_EOPNOTSUPP);
    forbid_cuda(forbidding);
    EXPECT_EQ(set_option<int>(forbidding, FI_OPT_FI_HMEM_P2P, FI_HMEM_P2P_DISABLED), -FI_EOPNOTSUPP);
}

TEST_F(GpuOptionsOnVerbs, RequiredCopiesNothingByTheDriverAndFailsWhatNoAdapterReaches) {
    Ends ends(kWithDescriptors, with_p2p(FI_HMEM_P2P_REQUIRED));
    const uint64_t copies = simulated_gpu()->counters().copies;
    move_every_way(ends);
    EXPECT_EQ(simulated_gpu()->counters().copies, copies);
    EXPECT_EQ(ends.total("gpu_staged_bytes"), ends.total("gpu_loopback_bytes"));

    const GpuWindow managed(ends.a, kSmall, MemoryKind::managed);
    EXPECT_EQ(ends.a.outcome(start_send(ends.a, ends.to_b, managed.operand())).err, FI_EIO);
    exchange(ends.a, ends.to_b, ends.b, kSmall);
}

// The trial that the option makes is not repeated, and has met only the first GPU.
TEST_F(GpuOptionsOnVerbs, WithCudaForbiddenRegisteringStartsNoWorkOnAGpu) {
    in_fresh_process({}, [] {
        Ends ends(kWithDescriptors, forbid_cuda);
        cuda::model::Settings settings = simulated_gpu()->settings();
        settings.forbid = true;
        simulated_gpu()->configure(settings);
        const uint64_t pinned = simulated_gpu()->live_objects().pinned_bytes;
        Node later(ends.a.domain, kNotEnabled);
        forbid_cuda(later);
        for (const int device : {0, 1}) move_every_way(ends, MemoryKind::plain, device);
        EXPECT_STREQ(simulated_gpu()->forbidden_call(), "");
        EXPECT_EQ(simulated_gpu()->live_objects().pinned_bytes, pinned);
    });
}

TEST_F(GpuOptionsOnVerbs, WithCudaForbiddenTransfersAndIdleTimeMakeNoCallAtAll) {
    for (const char* link : {"verbs", "auto"}) {
        for (const int keys : {kProviderKeys, int(FI_MR_ALLOCATED)}) {
            SCOPED_TRACE(testing::Message() << link << " " << keys);
            const Setting chosen("FI_IBX_LINK", link);
            Ends ends({.more_caps = FI_HMEM, .mr_mode = keys | FI_MR_HMEM}, forbid_cuda);
            EXPECT_FALSE(get_option<bool>(ends.a, kCudaPermitted));
            for (const size_t size : kSizes) {
                GpuWindow from(ends.a, size), sent(ends.b, size), written(ends.b, size), read(ends.a, size);
                from.fill(size);
                const uint64_t calls = simulated_gpu()->counters().calls;
                move_message(ends, from.operand(), sent.operand());
                move_by_write(ends, from.operand(), written.remote);
                ends.a.finish(start_read(ends.a, ends.to_b, read.operand(), sent.remote));
                if (size == kLarge && keys == kProviderKeys && on_verbs()) progress_for(1100ms); // a sweep
                EXPECT_EQ(simulated_gpu()->counters().calls, calls);
                for (const GpuWindow* each : {&sent, &written, &read}) each->check_pattern(size);
            }
        }
    }
}

TEST_F(GpuOptionsOnVerbs, WithCudaForbiddenEagerDataReachesTheGpuByALocalRead) {
    Ends ends(kWithDescriptors, forbid_cuda);
    GpuWindow expected(ends.b, 2 * kKiB), unexpected(ends.b, 2 * kKiB);
    const uint64_t before = simulated_gpu()->counters().bytes_from_adapters;
    Bytes message = pattern(2 * kKiB, 1);
    move_message(ends, message, expected.operand());
    ends.a.finish(start_send(ends.a, ends.to_b, message));
    ends.b.await_arrival(1);
    ends.b.finish(start_receive(ends.b, unexpected.operand()));
    expected.check_pattern(1);
    unexpected.check_pattern(1);
    EXPECT_EQ(ends.a.statistic("rendezvous_sends"), 0U);
    EXPECT_EQ(ends.b.statistic("gpu_loopback_bytes"), 4 * kKiB);
    EXPECT_EQ(simulated_gpu()->counters().bytes_from_adapters - before, 4 * kKiB);
}

TEST_F(GpuOptionsOnVerbs, WithCudaForbiddenARegionWithAnAuthorizationKeyServes) {
    char key[] = "0123456789abcdef";
    Options options = kWithDescriptors;
    options.endpoint_key = "0123456789abcdef";
    Ends ends(options, forbid_cuda);
    for (const size_t size : kSizes) {
        DeviceBuffer from(size), to(size);
        const auto register_with_key = [&](Node& node, const DeviceBuffer& buffer) {
            const iovec range{buffer.data(), size};
            const fi_mr_attr attributes{.mr_iov = &range,
                                        .iov_count = 1,
                                        .access = kAllRights,
                                        .auth_key_size = sizeof key - 1,
                                        .auth_key = reinterpret_cast<uint8_t*>(key),
                                        .iface = FI_HMEM_CUDA};
            Registered region;
            check(try_register(node, attributes, 0, region));
            return region;
        };
        const Registered source = register_with_key(ends.a, from), sink = register_with_key(ends.b, to);
        from.fill(1);
        move_message(ends, {from.span(), source.descriptor}, {to.span(), sink.descriptor});
        to.check_pattern(1);
        from.fill(2);
        move_by_write(ends, {from.span(), source.descriptor}, sink.remote);
        to.check_pattern(2);
        to.fill(3);
        ends.a.finish(start_read(ends.a, ends.to_b, {from.span(), source.descriptor}, sink.remote));
        from.check_pattern(3);
    }
    EXPECT_EQ(ends.a.statistic("one_sided_ops"), 0U) << "an adapter cannot check the authorization key";
}

TEST_F(GpuOptionsOnVerbs, EitherSideKeepsAPairOffSharedMemory) {
    const Setting both_links("FI_IBX_LINK", "auto");
    for (const int refusing : {0, 1, 2}) {
        int side = 0;
        Ends ends(kWithDescriptors,
                  [&](Node& node) { check(set_option(node, kSharedMemoryPermitted, side++ != refusing)); });
        move_every_way(ends);
        EXPECT_EQ(ends.total("shm_frames") > 0, refusing == 2);
        EXPECT_EQ(ends.total("gpu_rdma_bytes") > 0, refusing != 2);
    }
}

} // namespace
} // namespace ibx::test::gpu_api
