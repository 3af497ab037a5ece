// RMA goes one-sided once the initiator has learned what a key stands for, and stays right when that changes.
#include "cases/common.h"

#include <sys/mman.h>

#include <set>

namespace ibx::test {
namespace {

constexpr Options kOwnKeys{.mr_mode = kApplicationKeys};

// Elsewhere the same calls must give the same results, through the target's software.
bool learns_keys(const Node& node) {
    const bool on_iwarp =
        variable("IBX_SIM") == "iwarp" || std::string_view(node.info().domain_attr->name).starts_with("siw");
    return !on_iwarp && !on_datagrams() && peer_link(true) == "verbs";
}

void put(Pair& pair, Remote place, size_t size, uint64_t seed) {
    pair.a.finish(pair.a.write(pair.to_b, pattern(size, seed), place, FI_DELIVERY_COMPLETE));
}

// Runs the calls, of which the target's software must serve none.
void expect_one_sided(Pair& pair, const std::function<void()>& calls) {
    const uint64_t served = pair.b.statistic("served_rma_ops");
    const uint64_t one_sided = pair.a.statistic("one_sided_ops");
    calls();
    if (!learns_keys(pair.a)) return;
    EXPECT_EQ(pair.b.statistic("served_rma_ops"), served);
    EXPECT_GT(pair.a.statistic("one_sided_ops"), one_sided);
}

Region expose_with_key(Node& node, Buffer memory, uint64_t key,
                       uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE) {
    node.domain->next_key = key;
    return node.expose(memory, access);
}

Operation write_with_data(Pair& pair, View bytes, Remote place, uint64_t data) {
    return pair.a.start([&](Operation context) {
        return fi_writedata(pair.a.ep(), bytes.data(), bytes.size(), nullptr, data, pair.to_b, place.address,
                            place.key, context);
    });
}

TEST(LearnedKeysOnVerbs, ServeOnlyTheFirstOperationInEveryMode) {
    for (const auto& [type, mr_mode] : {std::pair{FI_EP_RDM, kApplicationKeys},
                                        {FI_EP_MSG, FI_MR_VIRT_ADDR},
                                        {FI_EP_RDM, FI_MR_PROV_KEY},
                                        {FI_EP_RDM, FI_MR_ALLOCATED}}) {
        Pair pair({.type = type, .mr_mode = mr_mode});
        Bytes memory = blank(kLarge + 9);
        const Region region = pair.b.expose(Buffer(memory).subspan(3));
        put(pair, region.remote, 1, 0);
        expect_one_sided(pair, [&] {
            for (const size_t size : {kSmall, 4 * kKiB + 1, kLarge}) {
                put(pair, region.remote + 5, size, size);
                check_pattern(View(memory).subspan(8, size), size);
                Bytes copy(size);
                pair.a.finish(pair.a.read(pair.to_b, copy, region.remote + 5));
                check_pattern(copy, size);
            }
        });
        EXPECT_TRUE(is_blank(View(memory).first(3)) && is_blank(View(memory).last(1)));
    }
}

TEST(LearnedKeysOnVerbs, ReachStaticAndSharedMemoryOnlyIfItsPagesStay) {
    static std::array<uint8_t, 3 * kKiB> initialised{1};
    const Mapping shared(8 * kKiB);
    ASSERT_EQ(mmap(shared.data(), shared.size(), PROT_READ | PROT_WRITE,
                   MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS, -1, 0),
              shared.data());
    for (const int mr_mode : {kApplicationKeys, int{FI_MR_ALLOCATED}}) {
        Pair pair({.mr_mode = mr_mode});
        for (const Buffer memory : {Buffer(initialised), Buffer(shared)}) {
            const Region region = pair.b.expose(memory);
            for (const uint64_t seed : {1, 2}) put(pair, region.remote, memory.size(), seed);
            check_pattern(memory, 2);
        }
        EXPECT_EQ(pair.a.statistic("one_sided_ops"),
                  mr_mode == FI_MR_ALLOCATED && learns_keys(pair.a) ? 2U : 0U);
    }
}

TEST(LearnedKeysOnVerbs, ServeSeveralRangesOfOneRegion) {
    Pair pair(kOwnKeys);
    const Window window(pair.b, 3 * kSmall);
    put(pair, window.remote, 1, 0);
    const fi_rma_iov ranges[] = {{2 * kSmall, kSmall, window.remote.key},
                                 {~uint64_t{0}, 0, window.remote.key},
                                 {0, kSmall, window.remote.key}};
    const Bytes bytes = pattern(2 * kSmall, 1);
    const Scattered source(bytes, 5);
    const fi_msg_rma request{source.iov(), nullptr, source.count(),     pair.to_b,
                             ranges,       3,       pair.a.operation(), 0};
    expect_one_sided(pair, [&] {
        post([&] { return fi_writemsg(pair.a.ep(), &request, FI_DELIVERY_COMPLETE); });
        pair.a.finish(request.context);
    });
    check_pattern(View(window.bytes).last(kSmall), 1);
    EXPECT_TRUE(is_blank(View(window.bytes).subspan(kSmall, kSmall)));
    EXPECT_TRUE(std::ranges::equal(View(window.bytes).first(kSmall), View(bytes).last(kSmall)));
}

// Unless it is `told`, the initiator starts before it has read the target's news, and the adapter refuses it.
TEST(LearnedKeysOnVerbs, AKeyThatIsReusedLeadsToItsNewRegion) {
    const Setting slow("FI_IBX_PROGRESS_INTERVAL", "100ms");
    constexpr size_t kCount = 20;
    for (const bool told : {true, false}) {
        for (const size_t size : {kSmall, 20 * kKiB}) {
            Pair pair(kOwnKeys);
            Bytes old_memory = blank(kCount * size), new_memory = blank(kCount * size);
            Region region = expose_with_key(pair.b, old_memory, 7);
            Bytes first(size);
            pair.a.finish(pair.a.read(pair.to_b, first, region.remote));
            region.mr.reset();
            region = expose_with_key(pair.b, new_memory, 7);
            if (told) exchange(pair.b, pair.to_a, pair.a, kSmall);

            const Bytes bytes = pattern(kCount * size, 1);
            for (size_t index = 0; index < kCount; ++index) {
                write_with_data(pair, View(bytes).subspan(index * size, size), region.remote + index * size,
                                index);
                pair.a.send(pair.to_b, {}, index);
            }
            std::set<uint64_t> reported;
            for (size_t index = 0; index < kCount; ++index) {
                const uint64_t data = pair.b.next().data;
                ASSERT_TRUE(data < kCount && reported.insert(data).second);
                EXPECT_EQ(std::memcmp(&new_memory[data * size], &bytes[data * size], size), 0);
            }
            for (size_t index = 0; index < kCount; ++index)
                EXPECT_EQ(pair.b.finish(pair.b.receive({}, 0, kAnyTag)).tag, index);
            for (size_t index = 0; index < 2 * kCount; ++index) EXPECT_EQ(pair.a.next().err, 0);
            expect_quiet(pair.b);
            EXPECT_TRUE(is_blank(old_memory));
            EXPECT_LE(pair.a.statistic("resumes"), told ? 0U : 1U);
            expect_one_sided(pair, [&] { put(pair, region.remote, size, 2); });
            check_pattern(View(new_memory).first(size), 2);
        }
    }
}

TEST(LearnedKeysOnVerbs, AFaultFailsOnlyItsOwnOperation) {
    Pair pair(kOwnKeys);
    Bytes memory = pattern(3 * kSmall, 1);
    Region region = pair.b.expose(Buffer(memory).subspan(kSmall, kSmall), FI_REMOTE_READ);
    Bytes local(kSmall);
    const auto read_error = [&](Remote place) {
        return pair.a.outcome(pair.a.read(pair.to_b, local, place)).err;
    };
    for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(read_error(region.remote), 0);
    EXPECT_EQ(read_error(region.remote + 1), FI_EACCES);
    EXPECT_EQ(read_error(region.remote + ~uint64_t{0}), FI_EACCES);
    EXPECT_EQ(read_error({0, region.remote.key + 1}), FI_EACCES);
    EXPECT_EQ(pair.a.outcome(pair.a.write(pair.to_b, local, region.remote)).err, FI_EACCES);
    expect_one_sided(pair, [&] { EXPECT_EQ(read_error(region.remote), 0); });
    EXPECT_EQ(pair.a.statistic("resumes"), 0U);
    check_pattern(memory, 1);

    region.mr.reset();
    local = blank(kSmall);
    EXPECT_EQ(read_error(region.remote), FI_EACCES);
    EXPECT_TRUE(is_blank(local));
    pair.warm_up();
}

TEST(LearnedKeysOnVerbs, ClosingRevokesThemAtOnce) {
    Pair pair(kOwnKeys);
    Window window(pair.b, kSmall);
    put(pair, window.remote, kSmall, 1);
    window.region.mr.reset();
    EXPECT_EQ(pair.a.outcome(write_with_data(pair, pattern(kSmall, 2), window.remote, 1)).err, FI_EACCES);
    check_pattern(window.bytes, 1);
    expect_quiet(pair.b);
}

TEST(LearnedKeysOnVerbs, FollowPagesThatAreReplaced) {
    constexpr size_t kSize = 16 * kKiB;
    for (const bool discards : {false, true}) {
        Pair pair(kOwnKeys);
        const Mapping memory(kSize);
        const Window bystander(pair.b, kSmall);
        const Region region = pair.b.expose(memory);
        {
            const Region overlapping = pair.b.expose(memory.subspan(100, kSize / 2));
            for (const Remote place : {region.remote, overlapping.remote, bystander.remote})
                put(pair, place, 1, 0);
        }
        expect_one_sided(pair, [&] { put(pair, region.remote, kSize, 1); });
        if (discards) {
            check_system(madvise(memory.data(), kSize / 4, MADV_DONTNEED));
        } else {
            ASSERT_EQ(mmap(memory.data(), kSize / 4, PROT_READ | PROT_WRITE,
                           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                      memory.data());
        }
        for (const uint64_t seed : {2, 3}) {
            put(pair, region.remote, kSize, seed);
            check_pattern(memory, seed);
        }
        put(pair, bystander.remote, kSmall, 4);
        expect_one_sided(pair, [&] { put(pair, bystander.remote, kSmall, 5); });
        check_pattern(bystander.bytes, 5);
    }
}

TEST(LearnedKeysOnVerbs, LeaveAMappingWholeOnceItsRegionHasClosed) {
    constexpr size_t kSize = 64 * kKiB;
    Pair pair(kOwnKeys);
    const Mapping memory(kSize), elsewhere(kSize);
    fill(memory, 1);
    put(pair, pair.b.expose(memory.subspan(kSize / 4, kSize / 4)).remote, 1, 0);
    ASSERT_EQ(mremap(memory.data(), kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere.data()),
              elsewhere.data());
    const Mapping refill(kSize, memory.data()); // or its destructor could unmap another's pages
}

TEST(LearnedKeysOnVerbs, TheTargetServesWhatItWillNotPin) {
    const Setting limit("FI_IBX_LEARNED_KEY_BYTES", "100k");
    Pair pair(kOwnKeys);
    const Window large(pair.b, kLarge);
    for (const uint64_t seed : {1, 2, 3}) put(pair, large.remote, kLarge, seed);
    check_pattern(large.bytes, 3);
    EXPECT_EQ(pair.a.statistic("one_sided_ops"), 0U);
    for (int turn = 0; turn < 2; ++turn) {
        const Window fitting(pair.b, 64 * kKiB);
        put(pair, fitting.remote, 1, 0);
        expect_one_sided(pair, [&] { put(pair, fitting.remote, kSmall, 1); });
    }
}

TEST(LearnedKeysOnVerbs, TheBufferOfOneLargeMessageIsNotPinnedForThem) {
    Pair pair(kOwnKeys);
    Bytes message = pattern(kSmall, 1), copy(kSmall);
    const Region region = pair.b.expose(message, FI_REMOTE_READ);
    const auto get = [&] { pair.a.finish(pair.a.read(pair.to_b, copy, region.remote)); };
    get();
    EXPECT_EQ(pair.b.statistic("registrations"), 0U);
    get();
    expect_one_sided(pair, get);
    check_pattern(copy, 1);
}

TEST(LearnedKeysOnVerbs, AreNotGivenForARegionWithAnAuthorizationKey) {
    Pair pair({.mr_mode = kApplicationKeys, .domain_key = "secret"});
    const Window window(pair.b, kSmall);
    for (const uint64_t seed : {1, 2}) put(pair, window.remote, kSmall, seed);
    check_pattern(window.bytes, 2);
    EXPECT_EQ(pair.a.statistic("one_sided_ops"), 0U);
}

TEST(LearnedKeysOnVerbsNatively, MoreRegionsThanAPeerRemembersAllWork) {
    constexpr size_t kCount = 1100;
    Pair pair(kOwnKeys);
    Bytes memory(kCount * 8);
    std::vector<Region> regions;
    for (size_t index = 0; index < kCount; ++index)
        regions.push_back(pair.b.expose(Buffer(memory).subspan(index * 8, 8)));
    for (const uint64_t seed : {1, 2}) {
        const Bytes bytes = pattern(memory.size(), seed);
        for (size_t index = 0; index < kCount; ++index)
            pair.a.write(pair.to_b, View(bytes).subspan(index * 8, 8), regions[index].remote,
                         FI_DELIVERY_COMPLETE);
        for (size_t index = 0; index < kCount; ++index) ASSERT_EQ(pair.a.next().err, 0);
        check_pattern(memory, seed);
    }
}

TEST(LearnedKeysOnVerbs, CountersAndRemoteDataFollowOneSidedOperations) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair(
            {.more_caps = FI_RMA_EVENT, .mr_mode = mr_mode, .counted = FI_REMOTE_READ | FI_REMOTE_WRITE});
        const Owned<fid_cntr> of_region = pair.b.domain->open_counter();
        const Window window(pair.b, kLarge);
        put(pair, window.remote, 1, 0);
        check(fi_mr_bind(window.region.mr.get(), &of_region->fid, FI_REMOTE_WRITE));
        put(pair, window.remote, 1, 0);
        expect_one_sided(pair, [&] {
            for (const size_t size : {kSmall, kLarge}) {
                Bytes bytes = pattern(size, size);
                const Operation written = write_with_data(pair, bytes, window.remote, size);
                const Completion entry = pair.b.next();
                check_pattern(View(window.bytes).first(size), size);
                EXPECT_TRUE(entry.data == size && entry.len == size);
                pair.a.finish(written);
                pair.a.finish(pair.a.read(pair.to_b, bytes, window.remote));
            }
        });
        expect_count(of_region.get(), 3);
        expect_count(pair.b.counter(FI_REMOTE_WRITE), 4);
        expect_count(pair.b.counter(FI_REMOTE_READ), 2);
    }
}

TEST(LearnedKeysOnVerbs, AreNotNeededForRemoteDataUnderAProviderKey) {
    Pair pair;
    pair.warm_up();
    const Window window(pair.b, kSmall);
    expect_one_sided(pair, [&] {
        pair.a.finish(write_with_data(pair, pattern(kSmall, 1), window.remote, 5));
        EXPECT_EQ(pair.b.next().data, 5U);
    });
    EXPECT_EQ(pair.a.outcome(write_with_data(pair, pattern(kSmall, 2), window.remote + kSmall, 6)).err,
              FI_EACCES);
    expect_quiet(pair.b);
    check_pattern(window.bytes, 1);
}

// The hints of MPICH's ch4:ofi, which copies the capabilities of the answer to no hints.
Info as_mpich() {
    Info any;
    check(fi_getinfo(0, nullptr, nullptr, 0, nullptr, out(any)));
    const Info hints(fi_allocinfo());
    hints->caps = any->caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    fi_domain_attr& domain = *hints->domain_attr;
    domain.threading = FI_THREAD_DOMAIN;
    domain.data_progress = domain.control_progress = FI_PROGRESS_MANUAL;
    domain.av_type = FI_AV_TABLE;
    domain.mr_mode = FI_MR_ENDPOINT;
    domain.resource_mgmt = FI_RM_ENABLED;
    domain.cq_data_size = 4;
    hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->tx_attr->msg_order =
        FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    hints->rx_attr->op_flags = FI_COMPLETION;
    hints->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return first_info(hints.get());
}

// Those of Sandia OpenSHMEM's default build.
Info as_shmem() {
    const Info hints(fi_allocinfo());
    hints->caps = FI_RMA | FI_ATOMIC | FI_RMA_EVENT;
    hints->ep_attr->type = FI_EP_RDM;
    fi_domain_attr& domain = *hints->domain_attr;
    domain.threading = FI_THREAD_DOMAIN;
    domain.data_progress = FI_PROGRESS_AUTO;
    domain.resource_mgmt = FI_RM_ENABLED;
    domain.mr_key_size = 1;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->tx_attr->inject_size = sizeof(long double);
    Info all;
    check(fi_getinfo(FI_VERSION(1, 5), nullptr, nullptr, 0, hints.get(), out(all)));
    return Info(fi_dupinfo(all.get()));
}

// Both libraries wait on counters. SHMEM also counts the writes to its regions, and there are more of them
// here than the target has credits for.
void put_and_get_while_the_target_is_stopped(Info (*choose)()) {
    constexpr uint64_t kInjects = 300;
    constexpr Options kBindings{.selective = true, .counted = FI_READ | FI_WRITE};
    Node node(std::make_shared<Domain>(choose()), kBindings);
    if (!learns_keys(node)) GTEST_SKIP() << "the target's software serves these keys here";
    Child target([=](Pipe& pipe) {
        const auto domain = std::make_shared<Domain>(choose());
        const Owned<fid_cntr> writes = domain->open_counter();
        Node node(domain, kBindings);
        const Window window(node, kLarge, 1);
        const bool counts = domain->info->caps & FI_RMA_EVENT && !(domain->info->caps & FI_TAGGED);
        if (counts) check(fi_mr_bind(window.region.mr.get(), &writes->fid, FI_REMOTE_WRITE));
        pipe.send(node.name());
        pipe.send(window.remote);
        pipe.await();
        if (counts) expect_count(writes.get(), kInjects + 1);
        check_pattern(window.bytes, 2);
        EXPECT_EQ(node.statistic("served_rma_ops"), 1U);
    });
    const fi_addr_t to = node.insert(target.receive<Address>());
    const auto remote = target.receive<Remote>();
    Bytes bytes(kLarge);
    node.finish(node.read(to, Buffer(bytes).first(8), remote));

    target.stop();
    node.finish(node.read(to, bytes, remote));
    check_pattern(bytes, 1);
    fill(bytes, 2);
    for (uint64_t index = 0; index < kInjects; ++index)
        post([&] {
            return fi_inject_write(node.ep(), &bytes[index * 8], 8, to, remote.address + index * 8,
                                   remote.key);
        });
    node.finish(
        node.write(to, View(bytes).subspan(kInjects * 8), remote + kInjects * 8, FI_DELIVERY_COMPLETE));
    expect_count(node.counter(FI_WRITE), kInjects + 1);
    Bytes seen(kLarge);
    node.finish(node.read(to, seen, remote));
    check_pattern(seen, 2);
    EXPECT_EQ(node.statistic("one_sided_ops"), kInjects + 3);
    target.resume();
    target.notify();
    target.join();
}

TEST(LearnedKeysOnVerbsBetweenProcesses, MpichNeedsNothingFromAStoppedTarget) {
    put_and_get_while_the_target_is_stopped(as_mpich);
}

TEST(LearnedKeysOnVerbsBetweenProcesses, ShmemNeedsNothingFromAStoppedTarget) {
    put_and_get_while_the_target_is_stopped(as_shmem);
}

} // namespace
} // namespace ibx::test
