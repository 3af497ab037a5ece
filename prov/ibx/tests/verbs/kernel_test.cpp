// What only a kernel's adapter can show.
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <deque>
#include <fstream>

#include "rig.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

size_t resident_bytes() {
    std::ifstream rollup("/proc/self/smaps_rollup");
    size_t kibibytes = 0;
    for (std::string word; rollup >> word && word != "Rss:";) {
    }
    rollup >> kibibytes;
    return kibibytes * 1024;
}

// Root ignores the memlock limit. An adapter stops serving a process whose rights change, so this comes
// first.
[[gnu::constructor]] void give_up_unlimited_locking() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct capabilities[2]{};
    syscall(SYS_capget, &header, capabilities);
    capabilities[0].effective &= ~(1U << CAP_IPC_LOCK);
    syscall(SYS_capset, &header, capabilities);
}

class MemlockLimit {
public:
    explicit MemlockLimit(rlim_t bytes) {
        getrlimit(RLIMIT_MEMLOCK, &before_);
        const rlimit lower{std::min(bytes, before_.rlim_max), before_.rlim_max};
        setrlimit(RLIMIT_MEMLOCK, &lower);
    }
    ~MemlockLimit() { setrlimit(RLIMIT_MEMLOCK, &before_); }

private:
    rlimit before_{};
};

TEST(Kernel, APortIsDescribed) {
    const Port port = first_port();
    EXPECT_FALSE(port.interface.empty());
    EXPECT_GT(port.prefix_length, 0U);
    EXPECT_GE(port.mtu, 256U);
    EXPECT_GT(port.bits_per_second, 0U);
}

// The guest's cable leads nowhere, so any other address on it is that of a dead host.
TEST(Kernel, ADeadHostDoesNotRefusePortZero) {
    const Network network;
    if (access("/sys/firmware/qemu_fw_cfg/by_name/opt/host", F_OK) != 0)
        GTEST_SKIP() << "this needs the guest";
    Address::Ip ip = network.a.address().ip();
    ip[3] = 99;
    End probe;
    probe.adopt(network.a.link->connect(network.a.address(), {AF_INET, ip, 0}, bytes_of("hello")));
    network.run_until([&] { return probe.down; });
    EXPECT_EQ(probe->fault.code, FI_EHOSTUNREACH) << probe->fault.reason;
}

TEST(Kernel, AFurtherPeerCostsLittleMemory) {
    constexpr size_t kConnections = 32;
    const Network network;
    std::deque<End> ends(2 * (kConnections + 1));
    size_t before = 0;
    for (size_t index = 0; index < ends.size(); index += 2) {
        network.connect(ends[index], ends[index + 1]);
        network.send(ends[index], pattern(32, index));
        network.run_until([&] { return !ends[index + 1].frames.empty(); });
        if (index == 0) before = resident_bytes();
    }
    const size_t each = (resident_bytes() - before) / (2 * kConnections);
    std::printf("resident bytes for each further peer: %zu\n", each);
    if (network.a.is_strict()) GTEST_SKIP() << "this adapter needs private receive buffers";
    EXPECT_LE(each, 64U << 10);
}

TEST(Kernel, APeerThatTakesNoFramesStaysAlive) {
    Settings settings = with_window(1024);
    settings.peer_timeout = std::chrono::seconds(3);
    Pair pair(settings);
    size_t sent = 0;
    for (const TimePoint end = now() + settings.peer_timeout; now() < end; usleep(10000)) {
        while (pair.left.try_send(pattern(8, sent))) ++sent;
        pair.a.turn();
    }
    ASSERT_FALSE(pair.left.down) << pair.left->fault.reason;
    EXPECT_TRUE(pair.a.is_strict() || sent < 1024) << "the shared receive queue never ran empty";
    pair.run_until([&] { return pair.right.frames.size() == sent; });
}

TEST(Kernel, TwoLinksWorkWithinEightMebibytes) {
    const MemlockLimit limit(8 << 20);
    Pair pair;
    exchange_at_random(pair, 1, 200);
}

TEST(Kernel, TooLowALimitSaysWhatIsNeeded) {
    std::string message;
    try {
        const MemlockLimit limit(64 << 10);
        const Host host;
    } catch (const Failure& failure) {
        message = failure.what();
    }
    EXPECT_NE(message.find("ulimit -l"), std::string::npos) << message;
    const size_t needs = message.find("needs ");
    if (needs == std::string::npos) GTEST_SKIP() << "this adapter pins its own queues first";
    const MemlockLimit enough(std::stoul(message.substr(needs + 6)) << 10);
    EXPECT_NO_THROW(Host());
}

} // namespace
} // namespace ibx::verbs_test
