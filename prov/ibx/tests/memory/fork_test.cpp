// Forking, which takes a kernel's adapter to mean anything.
#include <unistd.h>

#include <cstdio>

#include "harness/harness.h"

namespace ibx::test {
namespace {

TEST(Fork, TheParentsCachedBuffersStayItsOwn) {
    Pair pair;
    Bytes from(256 * kKiB), to(from.size());
    uint64_t seed = 0;
    const auto transfer = [&] {
        fill(from, ++seed);
        Operation received = pair.b.receive(to, 0);
        pair.a.finish(pair.a.send(pair.to_b, from, 0));
        pair.b.finish(received);
        check_pattern(to, seed);
    };
    transfer();

    // The child outlives a transfer, so the parent's writes meet pages that both could share.
    int gate[2];
    check_system(pipe(gate));
    const pid_t child = check_system(fork());
    if (child == 0) {
        char go;
        const bool intact = read(gate[0], &go, 1) == 1 && has_pattern(from, 1);
        Bytes().swap(from);
        _exit(intact ? 0 : 1);
    }
    transfer();
    check_system(write(gate[1], "!", 1));
    EXPECT_EQ(wait_for_exit(child), 0);

    EXPECT_EQ(std::system("exit 0"), 0);
    EXPECT_EQ(pclose(popen("exit 0", "r")), 0);
    transfer();
    EXPECT_EQ(pair.a.statistic("registrations"), 1U);
}

} // namespace
} // namespace ibx::test
