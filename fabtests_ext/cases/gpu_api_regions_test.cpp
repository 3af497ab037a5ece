// fi_mr_regattr on GPU memory: interfaces, flags and dmabufs, and memory that is freed under a region.
#include "cases/gpu_api.h"

#include <fcntl.h>
#include <unistd.h>

namespace ibx::test::gpu_api {
namespace {

int register_as(Node& node, Buffer memory, fi_hmem_iface iface, uint64_t flags, Registered& region) {
    const iovec range{memory.data(), memory.size()};
    return try_register(node, {.mr_iov = &range, .iov_count = 1, .access = kAllRights, .iface = iface}, flags,
                        region);
}

using GpuRegions = NeedsGpu;

TEST_F(GpuRegions, OtherVendorsInterfacesAreRefused) {
    Node node(kWithDescriptors);
    const DeviceBuffer buffer(kSmall);
    Registered region;
    for (const fi_hmem_iface iface : {FI_HMEM_ROCR, FI_HMEM_ZE, FI_HMEM_NEURON, FI_HMEM_SYNAPSEAI})
        EXPECT_EQ(register_as(node, buffer.span(), iface, 0, region), -FI_EOPNOTSUPP) << iface;
}

TEST_F(GpuRegions, EveryKindOfMemoryServesOnEitherGpu) {
    Ends ends(kWithDescriptors);
    for (const MemoryKind kind : kMemoryKinds) {
        SCOPED_TRACE(name_of(kind));
        move_every_way(ends, kind);
    }
    SKIP_WITHOUT_SIMULATED_GPU();
    move_every_way(ends, MemoryKind::plain, 1);
}

TEST_F(GpuRegions, TheDriverSaysWhereMemoryLiesWhateverTheInterfaceAndFlagsSay) {
    Ends ends(kWithDescriptors);
    const std::tuple<MemoryKind, fi_hmem_iface, uint64_t> claims[] = {
        {MemoryKind::plain, FI_HMEM_CUDA, FI_HMEM_DEVICE_ONLY},
        {MemoryKind::plain, FI_HMEM_CUDA, FI_HMEM_HOST_ALLOC},
        {MemoryKind::plain, FI_HMEM_SYSTEM, 0},
        {MemoryKind::managed, FI_HMEM_CUDA, FI_HMEM_DEVICE_ONLY},
        {MemoryKind::pinned_host, FI_HMEM_CUDA, FI_HMEM_HOST_ALLOC},
        {MemoryKind::pinned_host, FI_HMEM_CUDA, FI_HMEM_DEVICE_ONLY}};
    for (const auto& [kind, iface, flags] : claims) {
        DeviceBuffer from(kLarge, kind), to(kLarge, kind);
        Registered source, sink;
        check(register_as(ends.a, from.span(), iface, flags, source));
        check(register_as(ends.b, to.span(), iface, flags, sink));
        from.fill(1);
        move_message(ends, {from.span(), source.descriptor}, {to.span(), sink.descriptor});
        to.check_pattern(1);
    }
}

// It would be taken for host memory, and the CPU would fault at a peer's first write.
TEST_F(GpuRegions, ACudaAddressWithNoMemoryIsRefused) {
    Node node(kWithDescriptors);
    const Buffer freed = DeviceBuffer(4 * kMiB).span();
    Registered region;
    EXPECT_EQ(register_as(node, freed, FI_HMEM_CUDA, 0, region), -FI_EINVAL);
    EXPECT_EQ(register_as(node, {}, FI_HMEM_CUDA, 0, region), 0);
}

// aws-ofi-nccl rounds to pages, which small allocations share.
TEST_F(GpuRegions, OneThatBeginsInANeighbourOutlivesThat) {
    SKIP_WITHOUT_SIMULATED_GPU();
    Ends ends(kWithDescriptors);
    auto neighbour = std::make_unique<DeviceBuffer>(512);
    DeviceBuffer own(512);
    ASSERT_EQ(own.data(), neighbour->data() + 512);
    const Registered region = register_on_gpu(ends.b, {neighbour->data(), 1024});
    neighbour.reset();
    for (int i = 0; i < 4; ++i) GpuWindow(ends.b, 2 * kMiB); // each looks for freed memory
    Bytes message = pattern(own.size(), 1);
    move_by_write(ends, message, region.remote + 512);
    own.check_pattern(1);
    Bytes copy = blank(own.size());
    ends.a.finish(start_read(ends.a, ends.to_b, copy, region.remote + 512));
    check_pattern(copy, 1);
}

TEST_F(GpuRegions, ABufferAtAFreedOnesAddressGivesAndGetsItsOwnBytes) {
    for (const MemoryKind kind : {MemoryKind::plain, MemoryKind::vmm}) {
        Ends ends(kWithDescriptors);
        Registered source, sink;
        std::vector<Registered> left_open;
        for (uint64_t round = 0; round < 4; ++round) {
            DeviceBuffer from(kLarge, kind), to(kLarge, kind);
            if (round == 0) {
                source = register_on_gpu(ends.a, from.span());
                sink = register_on_gpu(ends.b, to.span(), kRemoteRights, 0);
            }
            from.fill(round);
            move_message(ends, {from.span(), source.descriptor}, {to.span(), sink.descriptor});
            to.check_pattern(round);

            const Remote fresh =
                left_open.emplace_back(register_on_gpu(ends.b, to.span(), kRemoteRights, 0)).remote;
            from.fill(10 + round);
            move_by_write(ends, {from.span(), source.descriptor}, fresh);
            to.check_pattern(10 + round);
        }
    }
}

// The start of the range stays as it was, and only its second mapping is replaced.
TEST_F(GpuRegions, ARangeThatWasPartlyMappedAnewIsRegisteredAnew) {
    SKIP_WITHOUT_SIMULATED_GPU();
    constexpr size_t kMapping = 2 * kMiB;
    Ends ends(kWithDescriptors);
    DeviceBuffer heap(2 * kMapping, MemoryKind::vmm);
    const Registered before = register_on_gpu(ends.b, heap.span(), kRemoteRights, 0);
    {
        const OnDevice scope;
        const cuda::PhysicalProperties properties{.location = {.device = 0}, .rdma_capable = true};
        const cuda::Access access{properties.location};
        cuda::PhysicalHandle physical = 0;
        check_cuda(CUDA_CALL(cuMemUnmap)(heap.pointer() + kMapping, kMapping));
        check_cuda(CUDA_CALL(cuMemCreate)(&physical, kMapping, &properties, 0));
        check_cuda(CUDA_CALL(cuMemMap)(heap.pointer() + kMapping, kMapping, 0, physical, 0));
        check_cuda(CUDA_CALL(cuMemRelease)(physical));
        check_cuda(CUDA_CALL(cuMemSetAccess)(heap.pointer() + kMapping, kMapping, &access, 1));
    }
    const Registered after = register_on_gpu(ends.b, heap.span(), kRemoteRights, 0);
    heap.fill(1);
    Bytes copy = blank(heap.size());
    ends.a.finish(start_read(ends.a, ends.to_b, copy, after.remote));
    check_pattern(copy, 1);
}

TEST_F(GpuRegions, OneOfTwoAlikeOutlivesTheOtherAndTheLastTakesItsKeyAlong) {
    Ends ends(kWithDescriptors);
    const DeviceBuffer memory(kLarge);
    Registered first = register_on_gpu(ends.b, memory.span(), kRemoteRights, 0);
    Registered second = register_on_gpu(ends.b, memory.span(), kRemoteRights, 0);
    first.mr.reset();
    Bytes message = pattern(kLarge, 1);
    move_by_write(ends, message, second.remote);
    memory.check_pattern(1);
    second.mr.reset();
    EXPECT_EQ(ends.a.outcome(start_read(ends.a, ends.to_b, message, second.remote)).err, FI_EACCES);
}

TEST_F(GpuRegions, ACounterCountsOnlyTheWritesToItsOwnRegistration) {
    Ends ends({.more_caps = FI_HMEM | FI_RMA_EVENT, .mr_mode = kProviderKeys | FI_MR_HMEM});
    const Owned<fid_cntr> counter = ends.b.domain->open_counter();
    const DeviceBuffer memory(kSmall);
    const Registered counted = register_on_gpu(ends.b, memory.span(), kRemoteRights, 0);
    Registered other = register_on_gpu(ends.b, memory.span(), kRemoteRights, 0);
    EXPECT_EQ(fi_mr_bind(counted.mr.get(), &counter->fid, FI_REMOTE_WRITE), -FI_EOPNOTSUPP);
    other.mr.reset();
    check(fi_mr_bind(counted.mr.get(), &counter->fid, FI_REMOTE_WRITE));
    other = register_on_gpu(ends.b, memory.span(), kRemoteRights, 0);
    Bytes message = pattern(kSmall, 1);
    for (const Remote remote : {other.remote, counted.remote}) move_by_write(ends, message, remote);
    expect_count(counter.get(), 1);
}

class GpuDmabuf : public NeedsGpu {
protected:
    static constexpr size_t kSize = 2 * kMiB;

    void SetUp() override {
        SKIP_WITHOUT_GPU();
        memory.emplace(kSize);
        fd = export_dmabuf(*memory);
        if (fd.get() < 0) GTEST_SKIP() << "this driver makes no dmabufs";
    }

    std::optional<DeviceBuffer> memory;
    Fd fd;
};

TEST_F(GpuDmabuf, ARangeOfItServesAfterItsDescriptorHasClosed) {
    constexpr size_t kOffset = 68 * kKiB + 24;
    for (const int keys : {kProviderKeys, kApplicationKeys}) {
        Ends ends({.more_caps = FI_HMEM, .mr_mode = keys | FI_MR_HMEM});
        Registered region;
        check(try_register(ends.b, Dmabuf{export_dmabuf(*memory).get(), kOffset, kLarge, memory->data()},
                           region));
        EXPECT_EQ(region.remote.address, keys == kProviderKeys ? memory->pointer() + kOffset : 0);
        for (const size_t size : kSizes) {
            Bytes written = pattern(size, 1), sent = pattern(size, 2);
            move_by_write(ends, written, region.remote);
            check_pattern(memory->download(kOffset, size), 1);
            move_message(ends, sent, {memory->span().subspan(kOffset, size), region.descriptor});
            check_pattern(memory->download(kOffset, size), 2);
        }
        Bytes two = blank(2);
        EXPECT_EQ(ends.a.outcome(start_read(ends.a, ends.to_b, two, region.remote + (kLarge - 1))).err,
                  FI_EACCES);
        EXPECT_TRUE(is_blank(memory->download(0, kOffset)));
        EXPECT_TRUE(is_blank(memory->download(kOffset + kLarge, kLarge)));
    }
}

TEST_F(GpuDmabuf, ABadDescriptorOrRangeIsRefused) {
    Ends ends(kWithDescriptors);
    const Fd other(check_system(open("/dev/null", O_RDONLY | O_CLOEXEC)));
    const int closed = Fd(check_system(fcntl(fd.get(), F_DUPFD_CLOEXEC, 900))).get();
    for (void* base : {static_cast<void*>(memory->data()), static_cast<void*>(nullptr)}) {
        const Dmabuf bad[] = {{-1, 0, kSize, base},
                              {closed, 0, kSize, base},
                              {other.get(), 0, kSize, base},
                              {fd.get(), 0, 0, base},
                              {fd.get(), 0, kSize + 1, base},
                              {fd.get(), kSize, 1, base},
                              {fd.get(), UINT64_MAX, 2, base},
                              {fd.get(), 1, SIZE_MAX, base}};
        for (const Dmabuf& dmabuf : bad) {
            Registered region;
            EXPECT_EQ(try_register(ends.a, dmabuf, region), -FI_EINVAL) << "case " << &dmabuf - bad;
        }
    }
}

TEST_F(GpuDmabuf, OnlyRegattrOfVersion120TakesExactlyOne) {
    const Dmabuf dmabuf{fd.get(), 0, kSize, memory->data()};
    Registered region;
    Node older(kWithDescriptors);
    EXPECT_EQ(try_register(older, dmabuf, region), -FI_EBADFLAGS);
    Ends ends(kWithDescriptors);
    EXPECT_EQ(fi_mr_reg(ends.a.domain->domain.get(), &dmabuf, kSize, kAllRights, 0, 0, kDmabufFlag,
                        out(region.mr), nullptr),
              -FI_EBADFLAGS);
    const auto* described = reinterpret_cast<const iovec*>(&dmabuf);
    for (const fi_mr_attr& attributes : {fi_mr_attr{described, 0}, {described, 2}, {nullptr, 1}})
        EXPECT_EQ(try_register(ends.a, attributes, kDmabufFlag, region), -FI_EINVAL);
}

TEST_F(GpuDmabuf, WithNoBaseAddressOnlyAnAdapterReachesIt) {
    constexpr size_t kOffset = 64 * kKiB;
    for (const int keys : {kProviderKeys, kApplicationKeys}) {
        for (const size_t offset : {size_t{0}, kOffset}) {
            Ends ends({.more_caps = FI_HMEM, .mr_mode = keys | FI_MR_HMEM});
            Registered region;
            const int result = try_register(ends.b, Dmabuf{fd.get(), offset, kLarge, nullptr}, region);
            if (on_shm() || (result != 0 && !has_modelled_gpudirect())) {
                EXPECT_EQ(result, -FI_EOPNOTSUPP);
                continue;
            }
            check(result);
            EXPECT_EQ(region.remote.address, keys == kProviderKeys ? offset : 0);
            for (const size_t size : kSizes) {
                Bytes written = pattern(size, size + offset), copy = blank(size);
                move_by_write(ends, written, region.remote);
                check_pattern(memory->download(offset, size), size + offset);
                ends.a.finish(start_read(ends.a, ends.to_b, copy, region.remote));
                EXPECT_EQ(copy, written);
            }
        }
    }
}

} // namespace
} // namespace ibx::test::gpu_api
