// Device memory that another process exports.
#include "cuda/test/fixture.h"

namespace ibx::cuda::model {
namespace {

// Each request frees the exporter's buffer, and makes one at the same address with the next pattern.
void export_buffers(Pipe& parent) {
    const OnDevice scope;
    const DeviceBuffer neighbour(8);
    for (uint64_t seed = 1;; ++seed) {
        DeviceBuffer buffer(100);
        buffer.fill(seed);
        IpcHandle handle{};
        check_cuda(cuIpcGetMemHandle(&handle, buffer.pointer() + 10));
        parent.send(handle);
        while (parent.receive<char>() == '?') parent.send(buffer.has_pattern(0));
    }
}

class SimCudaIpc : public testing::Test {
protected:
    static Result open(Pointer& mapping, const IpcHandle& handle) {
        return cuIpcOpenMemHandle_v2(&mapping, handle, kIpcEnablePeerAccess);
    }

    static Bytes contents_of(Pointer mapping) {
        Bytes bytes(100);
        check_cuda(cuMemcpyDtoH_v2(bytes.data(), mapping, bytes.size()));
        return bytes;
    }

    IpcHandle reallocate() {
        exporter_.notify();
        return exporter_.receive<IpcHandle>();
    }

    void TearDown() override { EXPECT_EQ(control().live_objects().ipc_mappings, 0U); }

    Gpu gpu_;
    Child exporter_{[](Pipe& parent) { export_buffers(parent); }};
    IpcHandle handle_ = exporter_.receive<IpcHandle>();
    Pointer mapping_ = 0;
};

TEST_F(SimCudaIpc, AMappingIsTheExportersMemoryUntilItsLastClose) {
    Pointer again = 0;
    size_t size = 0;
    check_cuda(open(mapping_, handle_));
    check_cuda(open(again, handle_));
    EXPECT_EQ(again, mapping_);
    check_cuda(cuMemGetAddressRange_v2(&again, &size, mapping_ + 99));
    EXPECT_EQ(std::pair(again, size), std::pair(mapping_, size_t{100}));
    check_cuda(cuIpcCloseMemHandle(mapping_));
    check_pattern(contents_of(mapping_), 1);

    check_cuda(cuMemcpyAsync(mapping_, pointer_to(pattern(100, 0).data()), 100, gpu_.stream));
    exporter_.send('?');
    EXPECT_FALSE(exporter_.receive<bool>());
    check_cuda(gpu_.await());
    exporter_.send('?');
    EXPECT_TRUE(exporter_.receive<bool>());

    check_cuda(cuIpcCloseMemHandle(mapping_));
    EXPECT_EQ(cuMemcpy(mapping_, mapping_, 1), error::kInvalidValue);
    EXPECT_EQ(cuIpcCloseMemHandle(mapping_), error::kInvalidValue);
    EXPECT_EQ(control().counters().ipc_opens, 1U);
}

TEST_F(SimCudaIpc, AStaleMappingShowsOldBytesAndBarsTheNewOne) {
    check_cuda(open(mapping_, handle_));
    const IpcHandle newer = reallocate();
    check_pattern(contents_of(mapping_), 1);
    Pointer second = 0;
    EXPECT_EQ(open(second, newer), error::kAlreadyMapped);
    check_cuda(cuIpcCloseMemHandle(mapping_));
    EXPECT_EQ(open(second, handle_), error::kInvalidHandle);
    check_cuda(open(second, newer));
    exporter_.kill();
    check_pattern(contents_of(second), 2);
    check_cuda(cuIpcCloseMemHandle(second));
    EXPECT_EQ(open(second, newer), error::kInvalidHandle);
}

TEST_F(SimCudaIpc, ClosingAMappingUnderACopyBreaksTheContext) {
    check_cuda(open(mapping_, handle_));
    check_cuda(cuMemcpyAsync(mapping_, mapping_ + 50, 50, gpu_.stream));
    check_cuda(cuIpcCloseMemHandle(mapping_));
    EXPECT_EQ(gpu_.await(), error::kIllegalAddress);
}

TEST_F(SimCudaIpc, ADamagedHandleAndOneOfThisProcessAreRefused) {
    for (size_t index = 0; index < sizeof handle_.bytes; ++index) {
        IpcHandle damaged = handle_;
        damaged.bytes[index] ^= 1;
        EXPECT_EQ(open(mapping_, damaged), error::kInvalidValue) << index;
    }
    EXPECT_EQ(open(mapping_, {}), error::kInvalidValue);
    const DeviceBuffer own(8);
    check_cuda(cuIpcGetMemHandle(&handle_, own.pointer()));
    EXPECT_EQ(open(mapping_, handle_), error::kInvalidContext);
}

TEST_F(SimCudaIpc, AnotherDeviceNeedsPeerAccess) {
    const OnDevice other(1);
    change(&Settings::peer_access, false);
    EXPECT_EQ(open(mapping_, handle_), error::kPeerAccessUnsupported);
    change(&Settings::peer_access, true);
    check_cuda(open(mapping_, handle_));
    EXPECT_EQ(attribute<int>(PointerAttribute::device_ordinal, mapping_), 0);
    check_cuda(cuIpcCloseMemHandle(mapping_));
}

TEST_F(SimCudaIpc, CanBeRefusedOnEitherSide) {
    const DeviceBuffer own(8);
    IpcHandle handle{};
    change(&Settings::ipc_open, false);
    EXPECT_EQ(open(mapping_, handle_), error::kMapFailed);
    EXPECT_EQ(cuIpcGetMemHandle(&handle, own.pointer()), kSuccess);
    change(&Settings::ipc, false);
    EXPECT_EQ(cuIpcGetMemHandle(&handle, own.pointer()), error::kNotSupported);
}

} // namespace
} // namespace ibx::cuda::model
