// Large messages on shm, of which each process copies half.
#include "cases/common.h"

#include <sys/syscall.h>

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
