// Memory that changes under the provider, limits on locked memory, and very large transfers.
#include "cases/common.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace ibx::test {
namespace {

// https://github.com/ofi-cray/libfabric-cray/issues/1350
TEST(Field, AnAddressMappedAgainGivesItsNewContents) {
    for (const char* entries : {"1024", "0"}) {
        const Setting cache("FI_MR_CACHE_MAX_COUNT", entries);
        Pair pair;
        std::optional<Mapping> memory(kLarge);
        for (uint64_t seed = 0; seed < scaled(3, 10, 1000); ++seed) {
            memory.emplace(kLarge, memory->data());
            fill(*memory, seed);
            Bytes buffer(kLarge);
            pair.b.finish(pair.b.read(pair.to_a, buffer, pair.a.expose(*memory).remote));
            check_pattern(buffer, seed);

            buffer = blank(kLarge);
            finish_both(pair, pair.a.send(pair.to_b, *memory, 1), pair.b.receive(buffer, 1));
            check_pattern(buffer, seed);

            memory.emplace(kLarge, memory->data());
            Operation received = pair.a.receive(*memory, 1);
            pair.b.finish(pair.b.send(pair.to_a, buffer, 1));
            pair.a.finish(received);
            check_pattern(*memory, seed);
        }
    }
}

TEST(CostOnVerbs, ABufferSentAgainAndAgainIsRegisteredOnce) {
    Pair pair;
    pair.warm_up();
    const Mapping message(kMiB);
    const Mapping buffer(kMiB);
    fill(message, 1);
    const uint64_t before = pair.a.statistic("registrations");
    const size_t count = scaled(10, 100, 1000);
    for (size_t turn = 0; turn < count; ++turn)
        finish_both(pair, pair.a.send(pair.to_b, message, 1), pair.b.receive(buffer, 1));
    check_pattern(buffer, 1);
    EXPECT_EQ(pair.a.statistic("registrations") - before, 1U);
    EXPECT_GE(pair.a.statistic("cache_hits"), count - 1);
}

void limit_locked_memory(rlim_t bytes) {
    const rlimit limit{bytes, bytes};
    check_system(setrlimit(RLIMIT_MEMLOCK, &limit));
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct none[2]{};
    check_system(syscall(SYS_capset, &header, none));
}

// https://github.com/openucx/ucx/issues/8229
TEST(FieldOnVerbsBetweenProcesses, AMessageFarAboveTheMemlockLimitArrives) {
    const LogCapture log;
    Child([](Pipe&) {
        limit_locked_memory(8 * kMiB);
        Pair pair;
        exchange(pair.a, pair.to_b, pair.b, 64 * kMiB);
    }).join();
    EXPECT_LE(log.lines_with("ulimit -l").size(), 2U);
}

TEST(FieldOnVerbsBetweenProcesses, AMemlockLimitTooLowToStartIsNamed) {
    const LogCapture log;
    Child child([](Pipe& pipe) {
        const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "1s");
        limit_locked_memory(64 * kKiB);
        try {
            Pair().warm_up();
            pipe.send(true);
        } catch (const std::exception& failure) {
            EXPECT_EQ(std::strstr(failure.what(), "timed out waiting"), nullptr);
            pipe.send(false);
        }
    });
    const bool started = child.receive<bool>();
    child.join();
    EXPECT_TRUE(started || !log.lines_with("ulimit -l").empty());
}

// The receiver may grow by twice its budget, and fails if it takes in more of the flood than that.
TEST(FloodNativelyBetweenProcesses, OfTenTimesTheBudgetRunsUnderACapOnMemory) {
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "AddressSanitizer holds freed memory back";
#endif
    constexpr size_t kSize = 4 * kKiB;
    constexpr uint64_t kPatterns = 61;
    const size_t budget = scaled(2 * kMiB, 8 * kMiB, 256 * kMiB);
    const uint64_t count = 10 * budget / kSize;
    const Setting setting("FI_IBX_UNEXPECTED_BYTES", std::to_string(budget).c_str());
    Node sender;
    Partner receiver(sender, {}, [=](Node& node, fi_addr_t parent, Pipe& pipe) {
        Bytes buffer(kSize);
        node.finish(node.send(parent, {}, 0, FI_DELIVERY_COMPLETE));
        const rlim_t cap = footprint().data_bytes + 2 * budget + 2 * kMiB;
        const rlimit limit{cap, cap};
        check_system(setrlimit(RLIMIT_DATA, &limit));
        pipe.notify();
        pipe.await();
        require(node.statistic("unexpected_bytes") > budget / 2, "the flood has used the budget");
        for (uint64_t number = 0; number < count; ++number) {
            check(fi_trecv(node.ep(), buffer.data(), kSize, nullptr, parent, 0, kAnyTag, &buffer));
            require(node.finish(&buffer).tag == number, "messages arrive in order");
            check_pattern(buffer, number % kPatterns);
        }
        pipe.await();
    });
    std::vector<Bytes> messages;
    for (uint64_t seed = 0; seed < kPatterns; ++seed) messages.push_back(pattern(kSize, seed));
    receiver.await();

    // The receiver posts nothing until all is offered, or the sender has been refused for a while.
    bool released = false;
    const auto release = [&] {
        if (!std::exchange(released, true)) receiver.notify();
    };
    for (uint64_t number = 0; number < count; ++number) {
        const auto start = Clock::now();
        post([&] {
            if (number * kSize > budget && Clock::now() > start + 500ms) release();
            return fi_tsend(sender.ep(), messages[number % kPatterns].data(), kSize, nullptr,
                            receiver.address, number, nullptr);
        });
    }
    release();
    for (uint64_t number = 0; number < count; ++number) ASSERT_EQ(sender.next().err, 0);
    receiver.notify();
    receiver.join();
}

// https://github.com/ofiwg/libfabric/issues/6203
TEST(FieldHuge, TransfersPastTwoAndFourGigabytesArriveWhole) {
    for (const size_t size : {2 * kGiB + 4 * kKiB, 4 * kGiB + 1, 5 * kGiB}) {
        const Mapping here(size);
        const Mapping there(size);
        Pair pair; // closes first, or a wait that times out would unmap memory under a transfer
        fill(here, 1);
        EXPECT_EQ(finish_both(pair, pair.a.send(pair.to_b, here, 1), pair.b.receive(there, 1)).len, size);
        check_pattern(there, 1);

        const Region region = pair.b.expose(there);
        fill(here, 2);
        pair.a.finish(pair.a.write(pair.to_b, here, region.remote, FI_DELIVERY_COMPLETE));
        check_pattern(there, 2);
        fill(there, 3);
        pair.a.finish(pair.a.read(pair.to_b, here, region.remote));
        check_pattern(here, 3);
    }
}

} // namespace
} // namespace ibx::test
