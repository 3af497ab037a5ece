// The simulated adapter's ways into device memory.
#include "cuda/test/fixture.h"
#include "sim/test/rig.h"

namespace ibx::cuda::model {
namespace {

constexpr size_t kPage = 4096;
constexpr uint32_t kMoved = 100;

enum class Way { dmabuf, peer_memory };

// The server registers device memory, and the client reads and writes it.
class SimCudaAdapter : public sim::Rig {
protected:
    void SetUp() override {
        start();
        connect();
    }

    void TearDown() override {
        Rig::TearDown();
        EXPECT_EQ(control().live_objects().registrations, 0U);
    }

    static Result export_pages(int& fd, const DeviceBuffer& buffer) {
        const Pointer first = buffer.pointer() / kPage * kPage;
        const size_t size = (buffer.pointer() + buffer.size() - first + kPage - 1) / kPage * kPage;
        return cuMemGetHandleForAddressRange(&fd, first, size, kHandleTypeDmabuf, 0);
    }

    static ibv_mr* enroll(sim::Side& side, const DeviceBuffer& buffer, Way way) {
        if (way == Way::peer_memory) return side.enroll(buffer.data(), buffer.size());
        int fd = -1;
        if (export_pages(fd, buffer) != kSuccess) return nullptr;
        const Fd closed_afterwards(fd);
        ibv_mr* region = ibv_reg_dmabuf_mr(side.domain, buffer.pointer() % kPage, buffer.size(),
                                           buffer.pointer(), fd, sim::kAllAccess);
        if (region) side.regions.push_back(region);
        return region;
    }

    Buffer host() { return {reinterpret_cast<uint8_t*>(client.memory.data()), kMoved}; }

    void move(ibv_wr_opcode opcode, Pointer remote, const ibv_mr* region) {
        require(region != nullptr, "the memory is registered");
        ibv_sge entry = client.bytes(0, kMoved);
        ibv_send_wr request = rdma(opcode, entry);
        request.wr.rdma = {remote, region->rkey};
        ASSERT_EQ(client.post(request), 0);
        ASSERT_EQ(client.outcome(), IBV_WC_SUCCESS);
    }

    void write(Pointer remote, const ibv_mr* region, uint64_t seed) {
        fill(host(), seed);
        move(IBV_WR_RDMA_WRITE, remote, region);
    }

    Gpu gpu_;
    DeviceBuffer neighbour_{8};
    DeviceBuffer device_{kMoved};
};

TEST_F(SimCudaAdapter, BothWaysReachPlainAndVmmMemoryAndNoOther) {
    change(&Settings::writes_ordered, true);
    for (const Way way : {Way::dmabuf, Way::peer_memory}) {
        for (const MemoryKind kind : {MemoryKind::plain, MemoryKind::vmm}) {
            const size_t across_mappings = 2 * kMiB - kMoved / 2;
            DeviceBuffer buffer(3 * kMiB, kind);
            const ibv_mr* region = enroll(server, buffer, way);
            write(buffer.pointer() + across_mappings, region, 1);
            check_pattern(buffer.download(across_mappings, kMoved), 1);
            buffer.upload(pattern(kMoved, 2), across_mappings);
            move(IBV_WR_RDMA_READ, buffer.pointer() + across_mappings, region);
            check_pattern(host(), 2);
        }
        for (const MemoryKind kind : {MemoryKind::managed, MemoryKind::pool})
            EXPECT_EQ(enroll(server, DeviceBuffer(kPage, kind), way), nullptr) << name_of(kind);
    }
    EXPECT_EQ(control().counters().dmabuf_registrations, 2U);
    EXPECT_EQ(control().counters().peer_memory_registrations, 2U);
    EXPECT_NE(enroll(server, DeviceBuffer(kPage, MemoryKind::pinned_host), Way::peer_memory), nullptr);
}

TEST_F(SimCudaAdapter, EachWayCanBeMissing) {
    change(&Settings::peer_memory, false);
    EXPECT_EQ(enroll(server, device_, Way::peer_memory), nullptr);
    EXPECT_EQ(errno, EFAULT);
    change(&Settings::dmabuf_import, false);
    EXPECT_EQ(enroll(server, device_, Way::dmabuf), nullptr);
    EXPECT_EQ(errno, EOPNOTSUPP);
    change(&Settings::dmabuf, false);
    int fd = -1;
    EXPECT_EQ(export_pages(fd, device_), error::kNotSupported);
}

TEST_F(SimCudaAdapter, ADmabufIsWholePagesAndARegionLiesWithinIt) {
    int fd = -1;
    EXPECT_EQ(cuMemGetHandleForAddressRange(&fd, device_.pointer(), kPage, kHandleTypeDmabuf, 0),
              error::kInvalidValue);
    EXPECT_EQ(cuMemGetHandleForAddressRange(&fd, neighbour_.pointer(), 8, kHandleTypeDmabuf, 0),
              error::kInvalidValue);
    check_cuda(export_pages(fd, device_));
    const Fd owned(fd);
    const auto refusal = [&](uint64_t offset, size_t size, uint64_t iova, int descriptor) {
        return ibv_reg_dmabuf_mr(server.domain, offset, size, iova, descriptor, sim::kAllAccess) ? 0 : errno;
    };
    EXPECT_EQ(refusal(512, kMoved, 0, fd), EINVAL);
    EXPECT_EQ(refusal(512, kPage, 512, fd), EINVAL);
    EXPECT_EQ(refusal(0, kPage, 0, server.events->fd), EINVAL);
    EXPECT_EQ(refusal(0, kPage, 0, -1), EBADF);

    server.regions.push_back(ibv_reg_dmabuf_mr(server.domain, 0, kPage, 0, fd, sim::kAllAccess));
    device_.fill(1);
    move(IBV_WR_RDMA_READ, device_.pointer() % kPage, server.regions.back());
    check_pattern(host(), 1);
}

TEST_F(SimCudaAdapter, ARegistrationStaysWithTheAllocationAndNotItsAddress) {
    for (const Way way : {Way::dmabuf, Way::peer_memory}) {
        std::optional<DeviceBuffer> buffer(kMoved);
        const Pointer address = buffer->pointer();
        buffer->fill(1);
        const ibv_mr* stale = enroll(server, *buffer, way);
        buffer.emplace(kMoved);
        ASSERT_EQ(buffer->pointer(), address);
        move(IBV_WR_RDMA_READ, address, stale);
        check_pattern(host(), 1);
        write(address, stale, 2);
        synchronize_gpu();
        EXPECT_TRUE(buffer->is_blank());
    }
}

TEST_F(SimCudaAdapter, AWriteIsSeenAfterAFlushOfItsDevice) {
    write(device_.pointer(), enroll(server, device_, Way::dmabuf), 1);
    {
        const OnDevice other(1);
        check_cuda(cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, value::kFlushToOwner));
    }
    change(&Settings::host_can_flush, false);
    EXPECT_EQ(cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, value::kFlushToOwner), error::kNotSupported);
    EXPECT_TRUE(device_.is_blank());
    change(&Settings::host_can_flush, true);
    device_.upload(blank(10), kMoved - 10);
    check_cuda(cuFlushGPUDirectRDMAWrites(kFlushCurrentContext, value::kFlushToOwner));
    check_pattern(device_.download(0, kMoved - 10), 1);
    EXPECT_TRUE(is_blank(device_.download(kMoved - 10, 10))) << "the GPU wrote these later";
}

TEST_F(SimCudaAdapter, AWriteIsSeenAfterTheSameAdapterHasReadTheDevice) {
    const DeviceBuffer elsewhere(kMoved);
    write(device_.pointer(), enroll(server, device_, Way::peer_memory), 1);
    ibv_sge through_client{elsewhere.pointer(), kMoved, enroll(client, elsewhere, Way::peer_memory)->lkey};
    ASSERT_EQ(client.post(rdma(IBV_WR_RDMA_WRITE, through_client)), 0);
    ASSERT_EQ(client.outcome(), IBV_WC_SUCCESS);
    move(IBV_WR_RDMA_READ, server.bytes(0, 0).addr, server.regions[0]);
    EXPECT_TRUE(is_blank(host())) << "what the other adapter took from the device";
    EXPECT_TRUE(device_.is_blank());
    move(IBV_WR_RDMA_READ, elsewhere.pointer(), enroll(server, elsewhere, Way::dmabuf));
    device_.check_pattern(1);
}

TEST_F(SimCudaAdapter, AnInlineSendFromADeviceFaults) {
    ibv_sge entry{device_.pointer(), 8, enroll(client, device_, Way::peer_memory)->lkey};
    EXPECT_DEATH(client.post(send(entry, IBV_SEND_INLINE | IBV_SEND_SIGNALED)), "");
}

} // namespace
} // namespace ibx::cuda::model
