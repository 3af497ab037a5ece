// Which way GPU memory takes, and that no mapping or registration outlives the buffer that it was made for.
#include "cases/gpu_api.h"

#include <set>

namespace ibx::test::gpu_api {
namespace {

using GpuPaths = NeedsGpu;
using GpuPathsOnShmBetweenProcesses = NeedsGpu;

void send_between(Pair& pair, Buffer from, Buffer to, uint64_t seed) {
    fill(from, seed);
    Operation received = pair.b.receive(to, 1);
    finish_both(pair, pair.a.send(pair.to_b, from, 1), received);
    check_pattern(to, seed);
}

TEST_F(GpuPaths, EveryKindOfMemoryReachesEveryOther) {
    uint64_t seed = 0;
    for (const MemoryKind source_kind : kMemoryKinds) {
        for (const MemoryKind sink_kind : kMemoryKinds) {
            SCOPED_TRACE(std::string(name_of(source_kind)) + " to " + name_of(sink_kind));
            Pair pair(kWithoutDescriptors);
            const size_t size = 2 * kMiB + 77; // so that VMM memory is two mappings
            const DeviceBuffer from(size, source_kind), to(size, sink_kind);
            send_between(pair, from.span(), to.span(), ++seed);

            const auto is_on_gpu = [](MemoryKind kind) { return kind != MemoryKind::pinned_host; };
            if (on_shm()) {
                const bool by_ipc = source_kind == MemoryKind::plain && is_on_gpu(sink_kind);
                EXPECT_EQ(pair.b.statistic("gpu_ipc_bytes"), by_ipc ? size : 0);
                EXPECT_EQ(pair.a.statistic("gpu_staged_bytes"), is_on_gpu(source_kind) && !by_ipc ? size : 0);
                EXPECT_EQ(pair.b.statistic("gpu_staged_bytes"), is_on_gpu(sink_kind) && !by_ipc ? size : 0);
            } else if (on_simulator()) {
                const auto can_register = [&](MemoryKind kind) {
                    return kind == MemoryKind::plain || !is_on_gpu(kind);
                };
                const bool by_adapter = can_register(source_kind) && can_register(sink_kind);
                EXPECT_EQ(total(pair, "gpu_staged_bytes") == 0, by_adapter);
                EXPECT_EQ(pair.b.statistic("gpu_rdma_bytes"), by_adapter && is_on_gpu(sink_kind) ? size : 0);
            }
        }
    }
}

TEST_F(GpuPaths, MoreMessagesThanPinnedBuffersAreStagedAtOnce) {
    constexpr size_t kPeers = 20;
    const Setting method("FI_IBX_RENDEZVOUS", "copy");
    Node hub(kWithoutDescriptors);
    const Node first(kWithoutDescriptors);
    std::deque<Node> peers;
    std::deque<DeviceBuffer> sources, sinks;
    for (size_t peer = 0; peer < kPeers; ++peer) {
        peers.emplace_back(first.domain, kWithoutDescriptors).insert(hub.name());
        sources.emplace_back(2 * kMiB).fill(peer);
        hub.receive(sinks.emplace_back(2 * kMiB).span(), peer);
    }
    for (size_t peer = 0; peer < kPeers; ++peer) peers[peer].send(0, sources[peer].span(), peer);
    for (size_t count = 0; count < kPeers; ++count) {
        const Completion entry = hub.next();
        ASSERT_EQ(entry.err, 0);
        sinks[entry.tag].check_pattern(entry.tag);
    }
    for (Node& peer : peers) EXPECT_EQ(peer.next().err, 0);
    EXPECT_EQ(hub.statistic("gpu_staged_bytes"), kPeers * 2 * kMiB);
}

TEST_F(GpuPaths, EachLongIovecIsStagedThroughPinnedBuffers) {
    SKIP_WITHOUT_SIMULATED_GPU();
    const Setting method("FI_IBX_RENDEZVOUS", "copy");
    Pair pair(kWithoutDescriptors);
    constexpr size_t kOnHost = 70 * kKiB + 1, kFirst = kMiB + 3, kSecond = 2 * kMiB;
    const Bytes message = pattern(kFirst + kSecond + kOnHost, 1);
    DeviceBuffer from_first(kFirst), from_second(kSecond, MemoryKind::plain, 1);
    const DeviceBuffer to_first(kFirst, MemoryKind::pool, 1), to_second(kSecond);
    Bytes from_host(message.end() - kOnHost, message.end()), to_host(kOnHost);
    from_first.upload(View(message).first(kFirst));
    from_second.upload(View(message).subspan(kFirst, kSecond));
    const iovec sources[] = {
        {from_first.data(), kFirst}, {from_second.data(), kSecond}, {from_host.data(), kOnHost}};
    const iovec sinks[] = {{to_first.data(), kFirst}, {to_host.data(), kOnHost}, {to_second.data(), kSecond}};

    Operation received = pair.b.start([&](Operation context) {
        return fi_trecvv(pair.b.ep(), sinks, nullptr, 3, FI_ADDR_UNSPEC, 1, 0, context);
    });
    Operation sent = pair.a.start([&](Operation context) {
        return fi_tsendv(pair.a.ep(), sources, nullptr, 3, pair.to_b, 1, context);
    });
    finish_both(pair, sent, received);
    Bytes arrived;
    for (const Bytes& piece : {to_first.download(), to_host, to_second.download()})
        arrived.insert(arrived.end(), piece.begin(), piece.end());
    check_pattern(arrived, 1);
    EXPECT_EQ(total(pair, "gpu_staged_bytes"), 2 * (kFirst + kSecond));
    EXPECT_EQ(simulated_gpu()->counters().pageable_copies, 0U);
}

// Small allocations share a block, and a large one covers the places of several.
constexpr size_t kSizesInTurn[] = {kLarge, kLarge, 8 * kKiB, 8 * kKiB, 3 * kMiB, 3 * kMiB, kLarge};

TEST_F(GpuPaths, AnAddressThatIsAllocatedAgainGivesItsNewContents) {
    Pair pair(kWithoutDescriptors);
    uint64_t seed = 0;
    for (const size_t size : kSizesInTurn) {
        const DeviceBuffer from(size), to(size);
        send_between(pair, from.span(), to.span(), ++seed);
    }
    EXPECT_TRUE(!simulated_gpu() || total(pair, on_shm() ? "gpu_ipc_bytes" : "gpu_rdma_bytes") > 12 * kMiB);
}

TEST_F(GpuPathsOnShmBetweenProcesses, AnAddressThatIsAllocatedAgainGivesItsNewContents) {
    Node node(kWithoutDescriptors);
    Partner sender(node, kWithoutDescriptors, [](Node& own, fi_addr_t parent, Pipe& pipe) {
        uint64_t seed = 0;
        for (const size_t size : kSizesInTurn) {
            DeviceBuffer message(size);
            message.fill(++seed);
            pipe.send(message.pointer());
            own.finish(own.send(parent, message.span(), 1));
        }
    });
    uint64_t seed = 0, bytes = 0;
    std::set<cuda::Pointer> addresses;
    for (const size_t size : kSizesInTurn) {
        addresses.insert(sender.receive<cuda::Pointer>());
        const DeviceBuffer buffer(size);
        node.finish(node.receive(buffer.span(), 1));
        buffer.check_pattern(++seed);
        bytes += size;
    }
    sender.join();
    EXPECT_LT(addresses.size(), std::size(kSizesInTurn)) << "no address came back, so this has shown nothing";
    EXPECT_EQ(node.statistic("gpu_ipc_bytes"), bytes);
}

// Takes three messages from different places in one buffer of another process.
void receive_from_gpu(Node& node, int senders_gpu) {
    Partner sender(node, kWithoutDescriptors, [=](Node& own, fi_addr_t parent, Pipe&) {
        const DeviceBuffer message(kLarge + 3, MemoryKind::plain, senders_gpu);
        for (size_t offset = 0; offset < 3; ++offset) {
            fill(message.span().subspan(offset), offset);
            own.finish(own.send(parent, message.span().subspan(offset, kLarge), 1));
        }
    });
    for (uint64_t seed = 0; seed < 3; ++seed) {
        const DeviceBuffer buffer(kLarge);
        node.finish(node.receive(buffer.span(), 1));
        buffer.check_pattern(seed);
    }
    sender.join();
}

TEST_F(GpuPathsOnShmBetweenProcesses, AMessageIsOneCopyAndItsBufferIsMappedOnce) {
    {
        Node node(kWithoutDescriptors);
        receive_from_gpu(node, 0);
        EXPECT_EQ(node.statistic("gpu_ipc_bytes"), 3 * kLarge);
        EXPECT_EQ(node.statistic("gpu_staged_bytes"), 0U);
    }
    if (!simulated_gpu()) return;
    EXPECT_EQ(simulated_gpu()->counters().copies, 3U);
    EXPECT_EQ(simulated_gpu()->counters().ipc_opens, 1U);
    wait_until("the mapping is closed", [] { return simulated_gpu()->live_objects().ipc_mappings == 0; });
}

TEST_F(GpuPathsOnShmBetweenProcesses, AnotherGpuIsReachedOneWayOrTheOther) {
    SKIP_WITHOUT_GPUS(2);
    Node node(kWithoutDescriptors);
    receive_from_gpu(node, 1);
    EXPECT_EQ(node.statistic("gpu_ipc_bytes") + node.statistic("gpu_staged_bytes"), 3 * kLarge);
    EXPECT_TRUE(!simulated_gpu() || node.statistic("gpu_staged_bytes") == 0);
}

TEST_F(GpuPathsOnShmBetweenProcesses, WhatCannotBeMappedIsStaged) {
    SKIP_WITHOUT_SIMULATED_GPU();
    for (const cuda::model::Settings settings :
         {cuda::model::Settings{.peer_access = false}, {.ipc_open = false}}) {
        simulated_gpu()->configure(settings);
        Node node(kWithoutDescriptors);
        receive_from_gpu(node, 1);
        EXPECT_EQ(node.statistic("gpu_ipc_bytes"), 0U);
        EXPECT_EQ(node.statistic("gpu_staged_bytes"), 3 * kLarge);
    }
}

} // namespace
} // namespace ibx::test::gpu_api
