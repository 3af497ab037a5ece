// GPUDirect RDMA: each way to register, rails, flushes, and the cache of registrations.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

cuda::model::Counters counted() { return simulated_gpu()->counters(); }
uint64_t live_registrations() { return simulated_gpu()->live_objects().registrations; }

void move_unregistered(Ends& ends, size_t size, uint64_t seed) {
    DeviceBuffer from(size), to(size);
    from.fill(seed);
    move_message(ends, from, to);
    to.check_pattern(seed);
}

using GpuDirectOnVerbs = NeedsGpuDirect;

TEST_F(GpuDirectOnVerbs, EitherWayToRegisterIsEnough) {
    for (const char* missing :
         {"IBX_SIM_CUDA_PEER_MEMORY", "IBX_SIM_CUDA_DMABUF", "IBX_SIM_CUDA_DMABUF_IMPORT"}) {
        SCOPED_TRACE(missing);
        in_fresh_process({{missing, "0"}}, [] {
            Ends ends(kWithoutDescriptors);
            move_unregistered(ends, kLarge, 1);
            EXPECT_EQ(ends.b.statistic("gpu_rdma_bytes"), kLarge);
            EXPECT_EQ(ends.total("gpu_staged_bytes"), 0U);
            move_every_way(ends);
            EXPECT_GE(counted().bytes_from_adapters, 5 * kLarge);
            const bool by_dmabuf = !simulated_gpu()->settings().peer_memory;
            EXPECT_EQ(counted().dmabuf_registrations > 0, by_dmabuf);
            EXPECT_EQ(counted().peer_memory_registrations > 0, !by_dmabuf);
        });
    }
}

TEST_F(GpuDirectOnVerbs, NoMessageThatWaitsForItsReceiveIsStaged) {
    Ends ends(kWithoutDescriptors);
    for (const size_t size : {4 * kKiB + 1, 6 * kKiB, 8 * kKiB}) {
        move_unregistered(ends, size, size);
        EXPECT_EQ(ends.total("gpu_staged_bytes"), 0U) << size;
    }
}

TEST_F(GpuDirectOnVerbs, WithNeitherWayAllIsStagedThroughPinnedBuffers) {
    for (const Environment& lack :
         {Environment{{"IBX_SIM_CUDA_DMABUF", "0"}, {"IBX_SIM_CUDA_PEER_MEMORY", "0"}},
          Environment{{"IBX_SIM", "iwarp"}}}) {
        in_fresh_process(lack, [] {
            const LogCapture log;
            Ends ends(kWithoutDescriptors);
            move_unregistered(ends, 3 * kMiB, 1);
            EXPECT_EQ(ends.total("gpu_staged_bytes"), 6 * kMiB);
            EXPECT_EQ(counted().pageable_copies, 0U);
            move_every_way(ends);
            EXPECT_EQ(ends.total("gpu_rdma_bytes") + counted().bytes_from_adapters, 0U);
            EXPECT_LE(log.lines_with("staged through the host").size(), 2U) << "one for each domain";
        });
    }
}

// The sink's bytes are checked as each operation ends, so every rail must have been flushed by then.
void move_over_both_rails(Ends& ends) {
    constexpr size_t kSize = 4 * kMiB;
    GpuWindow here(ends.a, kSize), there(ends.b, kSize);
    uint64_t seed = 0;
    const auto until_both_carry = [&](const char* what, GpuWindow& from, GpuWindow& to, const auto& move) {
        wait_until(what, [&] {
            const uint64_t first = ends.total("rail0_bytes"), second = ends.total("rail1_bytes");
            from.fill(++seed);
            move();
            to.check_pattern(seed);
            return ends.total("rail0_bytes") - first > kMiB && ends.total("rail1_bytes") - second > kMiB;
        });
    };
    until_both_carry("both rails carry a message", here, there,
                     [&] { move_message(ends, here.operand(), there.operand()); });
    until_both_carry("both rails carry a read", there, here,
                     [&] { ends.a.finish(start_read(ends.a, ends.to_b, here.operand(), there.remote)); });
    until_both_carry("both rails carry a write with CQ data", here, there,
                     [&] { move_by_write(ends, here.operand(), there.remote); });
    EXPECT_EQ(ends.total("gpu_staged_bytes"), 0U);
}

TEST_F(GpuDirectOnVerbs, EveryRailCarriesGpuMemoryAndIsFlushed) {
    for (const char* driver_flushes : {"1", "0"}) {
        SCOPED_TRACE(driver_flushes);
        in_fresh_process({{"IBX_SIM_TWO_ADAPTERS", "1"}, {"IBX_SIM_CUDA_HOST_CAN_FLUSH", driver_flushes}},
                         [] {
                             for (const Preparation& prepare : {Preparation(), Preparation(forbid_cuda)}) {
                                 Ends ends(kWithDescriptors, prepare);
                                 move_over_both_rails(ends);
                             }
                         });
    }
}

void expect_writes_to_be_visible(Options options) {
    const bool is_counted = options.counted != 0;
    Ends ends(options);
    move_every_way(ends);
    for (const size_t size : kSizes) {
        SCOPED_TRACE(size);
        GpuWindow here(ends.a, size), there(ends.b, size);
        here.fill(1);
        const uint64_t count = is_counted ? fi_cntr_read(ends.b.counter(FI_REMOTE_WRITE)) : 0;
        Operation written =
            start_write(ends.a, ends.to_b, here.operand(), there.remote, FI_DELIVERY_COMPLETE);
        if (is_counted) {
            expect_count(ends.b.counter(FI_REMOTE_WRITE), count + 1);
            there.check_pattern(1);
        }
        ends.a.finish(written);
        synchronize_gpu(); // which fi_cq(3) leaves to the application, if the target has no completion
        there.check_pattern(1);

        // A message of ibx's own from that memory must not pass the write, though.
        here.fill(2);
        written = start_write(ends.a, ends.to_b, here.operand(), there.remote);
        Bytes note = pattern(kSmall, 3), copy = blank(size);
        ends.a.finish(written);
        move_message(ends, note, Buffer(note));
        Operation received = start_receive(ends.a, copy);
        ends.b.finish(start_send(ends.b, ends.to_a, there.operand()));
        ends.a.finish(received);
        check_pattern(copy, 2);
    }
    EXPECT_GT(ends.total("gpu_rdma_bytes"), 0U);
}

TEST_F(GpuDirectOnVerbs, WhatAnAdapterWroteIsVisibleAtEachCompletionThatPromisesIt) {
    for (const auto& [name, value] : Environment{{"IBX_SIM_CUDA_HOST_CAN_FLUSH", "1"},
                                                 {"IBX_SIM_CUDA_HOST_CAN_FLUSH", "0"},
                                                 {"IBX_SIM_CUDA_WRITES_ORDERED", "1"}}) {
        SCOPED_TRACE(testing::Message() << name << "=" << value);
        in_fresh_process({{name, value}}, [] {
            for (const int keys : {kProviderKeys, kApplicationKeys, int(FI_MR_ALLOCATED)}) {
                expect_writes_to_be_visible({.more_caps = FI_HMEM, .mr_mode = keys | FI_MR_HMEM});
                expect_writes_to_be_visible(
                    {.more_caps = FI_HMEM | FI_RMA_EVENT, .mr_mode = keys, .counted = FI_REMOTE_WRITE});
            }
            const cuda::model::Settings settings = simulated_gpu()->settings();
            EXPECT_EQ(counted().flushes > 0, settings.host_can_flush && !settings.writes_ordered);
        });
    }
}

TEST_F(GpuDirectOnVerbs, AMessageThatIsOrderedAfterAWriteFindsItVisible) {
    Ends ends({.more_caps = FI_HMEM, .order = FI_ORDER_SAS | FI_ORDER_SAW});
    for (const size_t size : kSizes) {
        GpuWindow there(ends.b, size);
        Bytes written = pattern(size, 1), note = blank(kSmall);
        Operation write = start_write(ends.a, ends.to_b, written, there.remote);
        move_message(ends, note, Buffer(note));
        synchronize_gpu(); // which fi_cq(3) leaves to the application
        there.check_pattern(1);
        ends.a.finish(write);
    }
}

TEST_F(GpuDirectOnVerbs, ACachedRegistrationServesItsBufferAndNeverTheNextAtThatAddress) {
    Ends ends(kWithoutDescriptors);
    const uint8_t* address = nullptr;
    for (uint64_t round = 0; round < 100; ++round) {
        DeviceBuffer from(64 * kKiB), to(64 * kKiB);
        if (round == 0) address = from.data();
        ASSERT_EQ(from.data(), address);
        const uint64_t before = counted().dmabuf_registrations;
        for (const uint64_t seed : {2 * round, 2 * round + 1}) {
            from.fill(seed);
            move_message(ends, from, to);
            to.check_pattern(seed);
        }
        EXPECT_EQ(counted().dmabuf_registrations, before + 2);
        ASSERT_LE(live_registrations(), 8U) << "a registration keeps freed memory allocated";
    }
    EXPECT_EQ(ends.total("gpu_staged_bytes"), 0U);
    wait_until("the last are let go too", [] { return live_registrations() == 0; });
}

TEST_F(GpuDirectOnVerbs, ClosingLetsGoOfEverything) {
    DeviceBuffer from(kLarge), to(kLarge);
    {
        Ends ends(kWithoutDescriptors);
        Registered region = register_on_gpu(ends.a, from.span());
        EXPECT_EQ(live_registrations(), 1U);
        region.mr.reset();
        EXPECT_EQ(live_registrations(), 0U);
        move_message(ends, from, to);
        EXPECT_EQ(live_registrations(), 2U);
    }
    EXPECT_EQ(live_registrations(), 0U);
}

TEST_F(GpuDirectOnVerbs, ADescriptorOfFreedMemoryStillServesWhenItsRegistrationHasGone) {
    in_fresh_process({{"IBX_SIM_CUDA_HOST_CAN_FLUSH", "0"}}, [] {
        Ends ends(kWithDescriptors);
        const Registered region = register_on_gpu(ends.b, DeviceBuffer(kLarge).span());
        wait_until("the registration is let go", [] { return live_registrations() == 0; });
        const DeviceBuffer again(kLarge);
        for (const size_t size : kSizes) {
            Bytes message = pattern(size, size);
            move_message(ends, message, {again.span(), region.descriptor});
            check_pattern(again.download(0, size), size);
        }
    });
}

} // namespace
} // namespace ibx::test::gpu_api
