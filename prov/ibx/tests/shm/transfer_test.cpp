#include <linux/sched.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>

#include "harness/child.h"
#include "harness/environment.h"
#include "harness/payload.h"
#include "harness/system_calls.h"
#include "rig.h"
#include "support/handles.h"

namespace ibx::test {
namespace {

uint8_t name_fragments(const Scattered& memory, Fragment* fragments) {
    for (const iovec& piece : std::span(memory.iov(), memory.count())) {
        *fragments++ = {reinterpret_cast<uintptr_t>(piece.iov_base), piece.iov_len};
    }
    return memory.count();
}

struct Read : Transfer {
    explicit Read(size_t size, size_t local_pieces = 1, size_t remote_pieces = 1)
        : Transfer{.direction = Direction::read},
          source(pattern(size, size), remote_pieces),
          target(size, local_pieces) {
        local_count = name_fragments(target, local);
        remote_count = name_fragments(source, remote);
    }

    int run(Host& host, End& end) {
        end.connection->start(*this);
        host.run_until("the transfer",
                       [&] { return !end.transferred.empty() && end.transferred.back() == this; });
        end.transferred.clear();
        return error;
    }

    Scattered source;
    Scattered target;
};

class Transfers : public testing::Test {
protected:
    Host left, right;
    Ends ends = join(left, right);
};

TEST_F(Transfers, FragmentsNeedNotLineUp) {
    EXPECT_TRUE(ends.near.connection->traits.can_read);
    EXPECT_FALSE(ends.near.connection->traits.can_write);
    for (const size_t size : {100UL, 512 * kKiB, 3 * kMiB + 1}) {
        Read read(size, 3, kMaxFragments);
        ASSERT_EQ(read.run(left, ends.near), 0);
        check_pattern(read.target.gather(), size);
    }
}

TEST_F(Transfers, ManyAtOnceEachGetTheirOwnDataAndResult) {
    std::mt19937 random(1);
    std::deque<Read> copies;
    const auto is_bad = [](size_t number) { return number % 13 == 5; };
    for (size_t number = 0; number < 200; ++number) {
        const size_t size = 8 + random() % (number % 7 ? 10'000 : 700'000);
        Read& copy = copies.emplace_back(size, 1 + random() % 4, 1 + random() % 4);
        if (is_bad(number)) copy.remote[copy.remote_count - 1].address = 8;
        ends.near.connection->start(copy);
    }
    left.run_until("all", [&] { return ends.near.transferred.size() == copies.size(); });
    for (size_t number = 0; number < copies.size(); ++number) {
        ASSERT_EQ(ends.near.transferred[number], &copies[number]);
        ASSERT_EQ(copies[number].error, is_bad(number) ? FI_EOPNOTSUPP : 0) << number;
        ASSERT_EQ(copies[number].target.gather() == copies[number].source.gather(), !is_bad(number))
            << number;
    }
}

TEST_F(Transfers, EndInOrderAndALongOneKeepsTheLinkAwake) {
    Read first(4 * kMiB), second(100);
    ends.near.connection->start(first);
    ends.near.connection->start(second);
    left.link->arm();
    EXPECT_EQ(left.poll(), 0U);
    EXPECT_TRUE(readable(left.link->wake_fd()));
    left.run_until("both", [&] { return ends.near.transferred.size() == 2; });
    EXPECT_EQ(ends.near.transferred, (std::vector<Transfer*>{&first, &second}));
}

TEST_F(Transfers, MemoryThatTheKernelWillNotCopySendsThatTransferAloneToFrames) {
    const size_t page = getpagesize();
    const Mapping half_readable(2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS);
    mprotect(half_readable.data() + page, page, PROT_NONE);
    Read bad(2 * page), good(100);
    bad.remote[0].address = reinterpret_cast<uintptr_t>(half_readable.data());
    EXPECT_EQ(bad.run(left, ends.near), FI_EOPNOTSUPP);
    EXPECT_EQ(good.run(left, ends.near), 0);
}

TEST_F(Transfers, DoNotSucceedOnceThePeerMayHaveReusedItsBuffer) {
    Read read(100);
    ends.far.connection.reset();
    ends.near.connection->start(read);
    left.poll();
    EXPECT_EQ(ends.near.transferred.size(), 1U);
    EXPECT_EQ(read.error, FI_ECONNRESET);
    EXPECT_TRUE(is_blank({static_cast<const uint8_t*>(read.target.iov()->iov_base), 100}));
}

TEST_F(Transfers, CloseLetsGoOfThem) {
    Read read(4 * kMiB);
    ends.near.connection->start(read);
    left.poll();
    ends.near.connection.reset();
    EXPECT_FALSE(read.linked());
    const Bytes at_close = read.target.gather();
    left.poll_steadily();
    EXPECT_TRUE(read.target.gather() == at_close);
}

// The peer's socket stays open in a child of its own, so nothing but the read can tell that it has gone.
class ReplacedPeer : public testing::Test {
protected:
    void TearDown() override { peer.notify(); }

    void expect_no_bytes_from(uint64_t address) {
        read.remote[0].address = address;
        end.connection->start(read);
        host.poll();
        EXPECT_EQ(end.transferred.size(), 1U);
        EXPECT_NE(read.error, 0);
    }

    Read read{100};
    Host host;
    Child peer{[address = host.address()](Pipe& parent) {
        Host own;
        own.connect(address);
        parent.await();
        leave_descriptors_with_a_child(parent);
        execlp("sleep", "sleep", "100", nullptr);
    }};
    End& end = host.answer();
    const std::string proc = "/proc/" + std::to_string(peer.pid());

    void SetUp() override {
        peer.notify();
        wait_until("the peer is another program", [&] {
            std::string name;
            std::ifstream(proc + "/cmdline") >> name;
            return name.starts_with("sleep");
        });
    }
};

TEST_F(ReplacedPeer, IsNotReadAfterItHasExecuted) {
    uint64_t first_mapping = 0;
    std::ifstream(proc + "/maps") >> std::hex >> first_mapping;
    expect_no_bytes_from(first_mapping);
}

TEST_F(ReplacedPeer, IsNotReadAfterItsPidIsReused) {
    pid_t pid = peer.pid();
    peer.kill();
    clone_args twin{.exit_signal = SIGCHLD, .set_tid = reinterpret_cast<uintptr_t>(&pid), .set_tid_size = 1};
    const long made = syscall(SYS_clone3, &twin, sizeof twin);
    if (made == 0) _exit(int(sleep(100)));
    if (made < 0) GTEST_SKIP() << "choosing a pid needs root and Linux 5.5";
    expect_no_bytes_from(read.remote[0].address);
    kill(pid, SIGKILL);
    wait_for_exit(pid);
}

TEST(Containers, ADeniedReadTurnsReadsOffQuietly) {
    const LogCapture log;
    Child([](Pipe&) {
        deny_call(SYS_process_vm_readv);
        Host left, right;
        End& near = join(left, right).near;
        EXPECT_EQ(Read(100).run(left, near), FI_EOPNOTSUPP);
        EXPECT_FALSE(near.connection->traits.can_read);
        EXPECT_TRUE(near.try_send(8, 0));
    }).join();
    EXPECT_EQ(log.text(), "");
}

void talk_to_invisible_peer(const Address& address) {
    Host host;
    End& end = host.connect(address);
    require(!end.connection->traits.can_read, "a peer with no pid here cannot be read");
    require(Read(100).run(host, end) == FI_EOPNOTSUPP, "the read falls back");
    end.try_send(8, 5);
}

TEST(Containers, APeerInAnotherPidNamespaceGetsFramesOnly) {
    Host outside;
    Child container([address = outside.address()](Pipe& parent) {
        const bool apart = unshare(CLONE_NEWPID) == 0;
        parent.send(apart);
        if (!apart) return;
        const pid_t inside = fork();
        if (inside == 0) talk_to_invisible_peer(address);
        _exit(inside == 0 ? 0 : wait_for_exit(inside)); // the namespace is gone, so no exit handler can fork
    });
    if (!container.receive<bool>()) GTEST_SKIP() << "making a pid namespace needs root";
    End& end = outside.answer();
    outside.run_until("down", [&] { return end.down; });
    ASSERT_EQ(end.frames.size(), 1U);
    check_pattern(end.frames[0], 5);
}

} // namespace
} // namespace ibx::test
