#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness/child.h"
#include "harness/environment.h"
#include "rig.h"
#include "support/handles.h"
#include "system_calls.h"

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
    for (const size_t size : {100UL, 512 * kKiB, 3 * kMiB + 1}) {
        Read read(size, 3, kMaxFragments);
        ASSERT_EQ(read.run(left, ends.near), 0);
        check_pattern(read.target.gather(), size);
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

TEST_F(Transfers, ABadAddressFailsThatTransferAlone) {
    const size_t page = getpagesize();
    const Mapping half_readable(2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS);
    mprotect(half_readable.data() + page, page, PROT_NONE);
    Read bad(2 * page), good(100);
    bad.remote[0].address = reinterpret_cast<uintptr_t>(half_readable.data());
    EXPECT_EQ(bad.run(left, ends.near), FI_EFAULT);
    EXPECT_EQ(good.run(left, ends.near), 0);
}

TEST_F(Transfers, NeverWriteIntoThePeer) {
    Read write(100);
    write.direction = Transfer::Direction::write;
    EXPECT_EQ(write.run(left, ends.near), FI_EOPNOTSUPP);
    EXPECT_TRUE(ends.near.connection->traits.can_read);
}

TEST_F(Transfers, DoNotSucceedOnceThePeerMayHaveReusedItsBuffer) {
    Read read(100);
    ends.far.connection.reset();
    ends.near.connection->start(read);
    left.poll();
    EXPECT_EQ(ends.near.transferred.size(), 1U);
    EXPECT_EQ(read.error, FI_ECONNRESET);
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
