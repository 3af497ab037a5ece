// The hints, options and calls of the libraries that pass GPU memory to libfabric.
#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

Info consumer_hints(uint64_t caps, uint64_t mode, int mr_mode, fi_threading threading) {
    Info hints(fi_allocinfo());
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = caps;
    hints->mode = mode;
    hints->domain_attr->mr_mode = mr_mode;
    hints->domain_attr->threading = threading;
    return hints;
}

// MPICH asks with no hints and version 0, and then for the capabilities of the first entry that has FI_HMEM.
Info mpich_answer(int mr_mode) {
    Info all;
    check(fi_getinfo(0, nullptr, nullptr, 0, nullptr, out(all)));
    const fi_info* best = all.get();
    while (best != nullptr && (best->caps & FI_HMEM) == 0) best = best->next;
    require(best != nullptr && best->ep_attr->type == FI_EP_RDM, "an FI_EP_RDM entry has FI_HMEM");
    const Info hints = consumer_hints(best->caps, FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA,
                                      FI_MR_ENDPOINT | mr_mode, FI_THREAD_DOMAIN);
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->av_type = FI_AV_TABLE;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->cq_data_size = 4;
    hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->tx_attr->msg_order =
        FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    hints->rx_attr->op_flags = FI_COMPLETION;
    hints->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return answer_to(hints.get(), fi_version());
}

// MPICH registers the buffer of every message with remote rights and key 0, and closes none before its end.
struct Mpich : Ends {
    explicit Mpich(int mr_mode)
        : Ends(mpich_answer(mr_mode), {.selective = true, .counted = FI_READ | FI_WRITE}) {}

    void* describe(Node& node, Buffer memory) {
        if ((node.info().domain_attr->mr_mode & FI_MR_HMEM) == 0) return nullptr;
        return regions.emplace_back(register_on_gpu(node, memory, kRemoteRights, 0)).descriptor;
    }

    void send(Buffer from, Buffer to) {
        Operation received = start_receive(b, {to, describe(b, to)});
        void* descriptor = describe(a, from);
        if (descriptor == nullptr && from.size() <= a.info().tx_attr->inject_size) {
            post([&] { return fi_tinjectdata(a.ep(), from.data(), from.size(), 5, to_b, 1); });
        } else {
            a.finish(a.start([&](Operation context) {
                return fi_tsenddata(a.ep(), from.data(), from.size(), descriptor, 5, to_b, 1, context);
            }));
        }
        require(b.finish(received).data == 5, "the sender's rank arrives");
    }

    void send_checked(size_t size, uint64_t seed, MemoryKind kind = MemoryKind::plain) {
        DeviceBuffer from(size, kind), to(size, kind);
        from.fill(seed);
        send(from.span(), to.span());
        to.check_pattern(seed);
    }

    std::deque<Registered> regions;
};

constexpr int kMpichModes[] = {FI_MR_HMEM, FI_MR_HMEM | kProviderKeys};

using GpuOpenMpi = NeedsGpu;

// Its MPI_Mrecv passes the descriptor itself where an array of them belongs.
TEST_F(GpuOpenMpi, ClaimsAMessageWithABareDescriptor) {
    Ends ends(kWithDescriptors);
    for (const size_t size : kSizes) {
        for (const bool is_bare : {true, false}) {
            GpuWindow from(ends.a, size), to(ends.b, size);
            from.fill(size);
            Operation sent = start_send(ends.a, ends.to_b, from.operand());
            ends.b.await_arrival(1);
            const iovec whole{to.data(), size};
            void** descriptors = is_bare ? static_cast<void**>(to.region.descriptor) : &to.region.descriptor;
            const fi_msg_tagged call{&whole, descriptors, 1, FI_ADDR_UNSPEC, 1, 0, ends.b.operation()};
            for (const uint64_t flags : {FI_PEEK | FI_CLAIM, FI_CLAIM}) {
                check(fi_trecvmsg(ends.b.ep(), &call, flags | FI_COMPLETION));
                ends.b.finish(call.context);
            }
            ends.a.finish(sent);
            to.check_pattern(size);
        }
    }
}

using GpuMpich = NeedsGpu;

TEST_F(GpuMpich, MovesDeviceBuffersWithAndWithoutTheModeBit) {
    for (const int mode : {0, kProviderKeys, kMpichModes[0], kMpichModes[1]}) {
        SCOPED_TRACE(mode);
        Mpich job(mode);
        EXPECT_EQ(job.a.info().domain_attr->mr_mode, mode);
        for (const MemoryKind kind : kMemoryKinds) {
            SCOPED_TRACE(name_of(kind));
            if (kind == MemoryKind::pinned_host) continue; // which it does not register
            for (const size_t size : kSizes) job.send_checked(size, size, kind);
        }
    }
}

// Its own allocator of keys, for long active messages and dynamic windows, starts at 0 too.
TEST_F(GpuMpich, KeyZeroStillServesAHostRegion) {
    Mpich job(FI_MR_HMEM);
    DeviceBuffer from(kLarge), to(kLarge);
    for (const uint64_t seed : {1, 2}) {
        from.fill(seed);
        job.send(from.span(), to.span());
        to.check_pattern(seed);

        Bytes exposed = pattern(kLarge, 10 + seed), copy = blank(kLarge);
        Owned<fid_mr> region, second;
        const auto expose = [&](Owned<fid_mr>& result) {
            return fi_mr_reg(job.b.domain->domain.get(), exposed.data(), kLarge, FI_REMOTE_READ, 0, 0, 0,
                             out(result), nullptr);
        };
        ASSERT_EQ(expose(region), 0);
        EXPECT_EQ(expose(second), -FI_ENOKEY);
        job.send(from.span(), to.span());
        job.a.finish(start_read(job.a, job.to_b, copy, {0, 0}));
        check_pattern(copy, 10 + seed);
    }
}

// The first buffer that is attached to a dynamic window asks for key 0 as well.
TEST_F(GpuMpich, AGpuRegionThatFindsKeyZeroTakenGetsAnotherThatWorks) {
    Mpich job(FI_MR_HMEM);
    job.send_checked(kLarge, 1);
    const DeviceBuffer attached(kLarge);
    const Registered region = register_on_gpu(job.b, attached.span(), kRemoteRights, 0);
    job.send_checked(kLarge, 2);
    Bytes message = pattern(kLarge, 3);
    move_by_write(job, message, {0, fi_mr_key(region.mr.get())});
    attached.check_pattern(3);
}

TEST_F(GpuMpich, RegisteringOneBufferAgainAndAgainHoldsNothingMore) {
    for (const int mode : kMpichModes) {
        Mpich job(mode);
        DeviceBuffer from(kLarge), to(kLarge);
        job.send(from.span(), to.span());
        const size_t fds = footprint().fds;
        const auto pins = [] { return simulated_gpu() ? simulated_gpu()->live_objects().registrations : 0; };
        const uint64_t pinned = pins();
        for (size_t i = 0; i < 100'000; ++i) job.describe(job.a, from.span());
        EXPECT_LE(footprint().fds, fds);
        EXPECT_EQ(pins(), pinned);
        from.fill(1);
        job.send(from.span(), to.span());
        to.check_pattern(1);
    }
}

TEST_F(GpuMpich, MoreRangesThanADomainHasRegionsLeaveRoomForOthers) {
    SKIP_WITHOUT_SIMULATED_GPU(); // a real adapter would take minutes
    for (const int mode : kMpichModes) {
        Mpich job(mode);
        const size_t count = long_run() ? job.a.info().domain_attr->mr_cnt + 1000 : 140'000;
        DeviceBuffer from(count + kLarge), to(kLarge);
        exchange(job.a, job.to_b, job.b, kSmall);
        const size_t fds = footprint().fds;
        for (size_t i = 0; i < count; ++i) job.describe(job.a, from.span().subspan(i, kSmall));
        EXPECT_EQ(job.regions.back().remote.key, FI_KEY_NOTAVAIL) << "it takes none of the domain's regions";
        EXPECT_LE(footprint().fds, fds + 2);
        EXPECT_LE(simulated_gpu()->live_objects().registrations, 16'384U);

        from.upload(pattern(kLarge, 1), count);
        job.send(from.span().subspan(count), to.span());
        to.check_pattern(1);
        job.a.domain->next_key = 1;
        const Window window(job.a, kSmall, 2);
        Bytes copy = blank(kSmall);
        job.b.finish(start_read(job.b, job.to_a, copy, window.remote));
        check_pattern(copy, 2);
    }
}

// A registration with an adapter keeps the memory allocated.
TEST_F(GpuMpich, BuffersThatAreFreedBetweenMessagesAreLetGo) {
    for (const int mode : kMpichModes) {
        SCOPED_TRACE(mode);
        Mpich job(mode);
        for (uint64_t round = 0; round < 300; ++round) {
            job.send_checked(round % 2 == 0 ? 20 * kKiB : kSmall, round);
            if (simulated_gpu() == nullptr) continue;
            ASSERT_LE(simulated_gpu()->live_objects().registrations, 16U) << "in round " << round;
        }
        if (simulated_gpu() == nullptr) continue;
        wait_until("the last are let go too",
                   [] { return simulated_gpu()->live_objects().registrations == 0; });
    }
}

constexpr uint64_t kBothComms = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr int kNcclMrMode = FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_HMEM | kProviderKeys;

// aws-ofi-nccl goes on without GPUDirect if either is refused with -FI_EOPNOTSUPP. Other errors are fatal.
void set_nccl_options(Node& node) {
    for (const int option : {kSharedMemoryPermitted, kCudaPermitted}) {
        const int result = set_option(node, option, false);
        if (on_shm()) {
            EXPECT_EQ(result, -FI_EOPNOTSUPP);
        } else if (has_modelled_gpudirect()) {
            EXPECT_EQ(result, 0);
        } else {
            EXPECT_TRUE(result == 0 || result == -FI_EOPNOTSUPP) << result;
        }
    }
}

struct Nccl : Ends {
    Nccl(const Info& hints, uint32_t version) : Ends(answer_to(hints.get(), version), {}, set_nccl_options) {
        EXPECT_EQ(a.info().domain_attr->mr_mode, FI_MR_HMEM | kProviderKeys);
        if (!has_modelled_gpudirect()) return;
        cuda::model::Settings settings = simulated_gpu()->settings();
        settings.forbid = true;
        simulated_gpu()->configure(settings);
    }
    Nccl(const Nccl&) = delete;
    ~Nccl() {
        if (!has_modelled_gpudirect()) return;
        EXPECT_STREQ(simulated_gpu()->forbidden_call(), "");
        EXPECT_GT(total("gpu_rdma_bytes"), 0U);
        simulated_gpu()->reset();
    }

    // It reads from itself what it has received.
    void flush(Remote received, uint8_t first_byte) {
        Window word(b, 4);
        b.finish(start_read(b, itself, {Buffer(word.bytes), fi_mr_desc(word.region.mr.get())}, received));
        EXPECT_EQ(contents_of(word.bytes)[0], first_byte);
    }

    fi_addr_t itself = b.insert(b.name());
};

// From version 1.20 on it prefers a dmabuf.
Registered register_for_nccl(Node& node, const DeviceBuffer& buffer) {
    const Fd dmabuf =
        node.info().fabric_attr->api_version >= FI_VERSION(1, 20) ? export_dmabuf(buffer) : Fd();
    if (dmabuf.get() < 0) return register_on_gpu(node, buffer.span(), kAllRights, 0);
    Registered region;
    check(try_register(node, Dmabuf{dmabuf.get(), 0, buffer.size(), buffer.data()}, region));
    return region;
}

using GpuNccl = NeedsGpu;

TEST_F(GpuNccl, SendsAndReceives) {
    const Info hints = consumer_hints(FI_MSG | FI_TAGGED | kBothComms | FI_HMEM | FI_RMA | FI_READ,
                                      FI_CONTEXT | FI_CONTEXT2, kNcclMrMode, FI_THREAD_SAFE);
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    for (const uint32_t version : {FI_VERSION(1, 20), FI_VERSION(1, 18), FI_VERSION(1, 6)}) {
        SCOPED_TRACE(version);
        Nccl job(hints, version);
        DeviceBuffer from(2 * kMiB), to(2 * kMiB);
        const Registered source = register_for_nccl(job.a, from), sink = register_for_nccl(job.b, to);
        size_t offset = 0;
        for (const size_t size : kSizes) {
            from.upload(pattern(size, size), offset);
            move_message(job, {from.span().subspan(offset, size), source.descriptor},
                         {to.span().subspan(offset), sink.descriptor});
            job.flush(sink.remote + offset, pattern(1, size)[0]);
            check_pattern(to.download(offset, size), size);
            offset += size;
        }
    }
}

TEST_F(GpuNccl, WritesWithCqDataAndCopiesEagerDataByAReadOfItself) {
    const Info hints = consumer_hints(FI_MSG | FI_RMA | kBothComms | FI_HMEM, FI_CONTEXT | FI_CONTEXT2,
                                      kNcclMrMode, FI_THREAD_COMPLETION);
    hints->domain_attr->cq_data_size = 4;
    for (const uint32_t version : {FI_VERSION(1, 20), FI_VERSION(1, 18)}) {
        SCOPED_TRACE(version);
        Nccl job(hints, version);
        DeviceBuffer from(2 * kMiB), to(2 * kMiB);
        const Registered source = register_for_nccl(job.a, from), sink = register_for_nccl(job.b, to);
        for (const size_t size : kSizes) {
            from.upload(pattern(size, size));
            move_by_write(job, {from.span().first(size), source.descriptor}, sink.remote);
            check_pattern(to.download(0, size), size);
            job.flush(sink.remote, pattern(1, size)[0]);
        }

        Window bounce(job.b, 8 * kKiB);
        const size_t size = bounce.bytes.size();
        from.fill(1);
        Operation received = job.b.start([&](Operation context) {
            return fi_recv(job.b.ep(), bounce.bytes.data(), size, fi_mr_desc(bounce.region.mr.get()),
                           FI_ADDR_UNSPEC, context);
        });
        job.a.finish(job.a.start([&](Operation context) {
            return fi_senddata(job.a.ep(), from.data(), size, source.descriptor, 9, job.to_b, context);
        }));
        EXPECT_EQ(job.b.finish(received).data, 9U);
        job.b.finish(start_read(job.b, job.itself, {to.span().first(size), sink.descriptor}, bounce.remote));
        check_pattern(to.download(0, size), 1);
    }
}

using GpuNvshmem = NeedsGpu;

// Its heap is mapped piece by piece. It waits for counters, and a target flushes by a read of itself.
TEST_F(GpuNvshmem, PutsGetsAndSignalsOnItsHeap) {
    const Info hints = consumer_hints(FI_RMA | FI_ATOMIC | FI_HMEM, 0, kProviderKeys, FI_THREAD_SAFE);
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    const Info info = answer_to(hints.get(), FI_VERSION(1, 5));
    EXPECT_EQ(info->domain_attr->mr_mode, kProviderKeys);
    EXPECT_GE(info->tx_attr->inject_size, 16U);
    EXPECT_EQ(info->nic == nullptr, on_shm());
    for (const MemoryKind kind : {MemoryKind::vmm, MemoryKind::plain}) {
        SCOPED_TRACE(name_of(kind));
        Ends job(info, {.selective = true, .counted = FI_READ | FI_WRITE});
        GpuWindow here(job.a, 4 * kMiB, kind), there(job.b, 4 * kMiB, kind);
        fid_ep* ep = job.a.ep();
        const Remote heap = there.remote;
        void* descriptor = here.region.descriptor;
        uint64_t writes = 0, reads = 0;
        const fi_addr_t itself = job.b.insert(job.b.name());
        Bytes word = blank(8);
        for (const size_t size : {kSmall, kLarge, 3 * kMiB}) {
            here.upload(pattern(size, 1));
            post([&] {
                return fi_write(ep, here.data(), size, descriptor, job.to_b, heap.address, heap.key, nullptr);
            });
            expect_count(job.a.counter(FI_WRITE), ++writes);
            job.b.finish(start_read(job.b, itself, Buffer(word), heap));
            check_pattern(there.download(0, size), 1);
            there.upload(pattern(size, 2));
            post([&] {
                return fi_read(ep, here.data(), size, descriptor, job.to_b, heap.address, heap.key, nullptr);
            });
            expect_count(job.a.counter(FI_READ), ++reads);
            check_pattern(here.download(0, size), 2);
        }

        uint64_t value = 40, fetched = 0;
        job.a.finish(start_write(job.a, job.to_b, bytes_of(value), heap, FI_INJECT | FI_DELIVERY_COMPLETE));
        value = 2;
        post([&] {
            return fi_fetch_atomic(ep, &value, 1, nullptr, &fetched, nullptr, job.to_b, heap.address,
                                   heap.key, FI_UINT64, FI_SUM, nullptr);
        });
        expect_count(job.a.counter(FI_READ), ++reads);
        EXPECT_EQ(fetched, 40U);
        std::memcpy(&value, there.download(0, sizeof value).data(), sizeof value);
        EXPECT_EQ(value, 42U);
        if (has_modelled_gpudirect()) {
            EXPECT_EQ(job.a.statistic("one_sided_ops"), 7U);
        }
    }
}

} // namespace
} // namespace ibx::test::gpu_api
