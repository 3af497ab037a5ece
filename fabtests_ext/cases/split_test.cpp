// Large messages on shm, of which each process copies half.
#include "cases/common.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "harness/system_calls.h"

namespace ibx::test {
namespace {

// Whatever the defaults are on this processor.
struct SplitOnShm : testing::Test {
    Setting eager{"FI_IBX_EAGER_LIMIT", "1k"};
    Setting direct{"FI_IBX_DIRECT_LIMIT", "0"};
    Setting split{"FI_IBX_SPLIT_LIMIT", "0"};
};
using SplitOnShmBetweenProcesses = SplitOnShm;

TEST_F(SplitOnShm, EachSideCopiesHalf) {
    Pair pair;
    exchange(pair.a, pair.to_b, pair.b, kMiB);
    EXPECT_EQ(pair.a.statistic("direct_bytes"), kMiB / 2);
    EXPECT_EQ(pair.b.statistic("direct_bytes"), kMiB);
    EXPECT_EQ(total(pair, "copied_bytes"), 0U);
}

TEST_F(SplitOnShm, BelowTheLimitTheReceiverCopiesAll) {
    const Setting limit("FI_IBX_SPLIT_LIMIT", "2m");
    Pair pair;
    exchange(pair.a, pair.to_b, pair.b, kMiB);
    EXPECT_EQ(pair.a.statistic("direct_bytes"), kMiB);
}

TEST_F(SplitOnShm, ByDefaultAReceiveNeedsNothingFromASenderThatComputes) {
    const Setting automatic("FI_IBX_SPLIT_LIMIT", nullptr), slow("FI_IBX_PROGRESS_INTERVAL", "600s");
    Pair pair;
    pair.warm_up();
    const Bytes message = pattern(kLarge, 1);
    Bytes buffer(kLarge);
    pair.a.pause();
    Operation sent = pair.a.send(pair.to_b, message, 1);
    pair.b.finish(pair.b.receive(buffer, 1));
    check_pattern(buffer, 1);
    EXPECT_EQ(pair.a.statistic("direct_bytes"), 0U);
    pair.a.resume();
    pair.a.finish(sent);
}

TEST_F(SplitOnShm, ATruncatedMessageFillsItsBufferAndNoMore) {
    Pair pair;
    for (const size_t room : {size_t{2047}, size_t{2048}, 100 * kKiB + 1}) {
        const Bytes message = pattern(kLarge, room);
        Bytes buffer = blank(kLarge);
        Operation received = pair.b.receive(Buffer(buffer).first(room), 1);
        pair.a.finish(pair.a.send(pair.to_b, message, 1));
        EXPECT_EQ(pair.b.outcome(received).err, FI_ETRUNC);
        check_pattern(View(buffer).first(room), room);
        EXPECT_TRUE(std::ranges::equal(View(buffer).subspan(room), blank(kLarge - room)));
    }
}

// Sends a message of which the first half is not in memory until the parent says so.
void send_from_slow_memory(Node& node, fi_addr_t parent, Pipe& pipe) {
    const Mapping message(kMiB);
    const Bytes contents = pattern(kMiB, 1);
    const Fd faults(static_cast<int>(syscall(SYS_userfaultfd, 0)));
    pipe.send(faults.get() >= 0);
    if (faults.get() < 0) return;
    uffdio_api api{.api = UFFD_API};
    uffdio_register half{{reinterpret_cast<uintptr_t>(message.data()), kMiB / 2},
                         UFFDIO_REGISTER_MODE_MISSING};
    check_system(ioctl(faults.get(), UFFDIO_API, &api));
    check_system(ioctl(faults.get(), UFFDIO_REGISTER, &half));

    const std::jthread pager([&] {
        uffd_msg fault;
        check_system(read(faults.get(), &fault, sizeof fault));
        pipe.notify();
        std::this_thread::sleep_for(1500ms);
        uffdio_copy pages{half.range.start, reinterpret_cast<uintptr_t>(contents.data()), half.range.len};
        check_system(ioctl(faults.get(), UFFDIO_COPY, &pages));
    });
    node.outcome(node.send(parent, message, 1));
}

TEST_F(SplitOnShmBetweenProcesses, NothingIsWrittenAfterACloseHoweverLongTheSenderIsStuck) {
    const Setting impatient("FI_IBX_CLOSE_TIMEOUT", "10ms");
    Bytes buffer(kMiB);
    auto node = std::make_unique<Node>();
    Partner sender(*node, {}, send_from_slow_memory);
    if (!sender.receive<bool>()) GTEST_SKIP() << "catching the kernel's page faults needs root";
    node->receive(buffer, 1);
    sender.await();
    node.reset();
    std::ranges::copy(blank(kMiB), buffer.begin());
    sender.join();
    EXPECT_TRUE(buffer == blank(kMiB));
}

// The connection is made first, so that the denial is met in the middle of a transfer.
TEST_F(SplitOnShmBetweenProcesses, AHalfThatCannotBeCopiedGoesByFrames) {
    for (const auto& [call, by_frames] :
         {std::pair{SYS_process_vm_writev, kMiB / 2}, {SYS_process_vm_readv, kMiB}}) {
        Child([call = call, by_frames = by_frames](Pipe&) {
            const Setting slow("FI_IBX_PROGRESS_INTERVAL", "100s"); // the filter holds for this thread alone
            Pair pair;
            pair.warm_up();
            deny_call(call);
            exchange(pair.a, pair.to_b, pair.b, kMiB);
            EXPECT_EQ(pair.b.statistic("copied_bytes"), by_frames);
            exchange(pair.a, pair.to_b, pair.b, kLarge);
        }).join();
    }
}

} // namespace
} // namespace ibx::test
