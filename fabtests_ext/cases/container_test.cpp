// Processes that are confined as containers confine them.
#include "cases/common.h"
#include "harness/system_calls.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace ibx::test {
namespace {

// Tells the parent this endpoint's name, and learns the parent's.
fi_addr_t meet(Node& node, Pipe& pipe) {
    pipe.send(node.name());
    return node.insert(pipe.receive<Address>());
}

// Gives process_vm_writev this seccomp action, in the calling thread and in those that it starts.
void on_writing_by_pid(uint32_t action) {
    sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, action), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog program{std::size(steps), steps};
    const unsigned flags = action == SECCOMP_RET_USER_NOTIF ? SECCOMP_FILTER_FLAG_NEW_LISTENER : 0;
    check_system(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    check_system(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program));
}

// Both of two processes run this: each sends to, reads from and writes to the other.
void trade(Pipe& pipe, size_t large) {
    Node node;
    const fi_addr_t peer = meet(node, pipe);
    const Window window(node, large, 1);
    pipe.send(window.remote);
    const auto remote = pipe.receive<Remote>();

    for (const size_t size : {kSmall, kLarge, large}) {
        const Bytes message = pattern(size, size);
        Bytes buffer(size);
        Operation received = node.receive(buffer, 1);
        node.finish(node.send(peer, message, 1));
        node.finish(received);
        check_pattern(buffer, size);
    }
    Bytes bytes(large);
    node.finish(node.read(peer, bytes, remote));
    check_pattern(bytes, 1);
    fill(bytes, 2);
    node.finish(node.write(peer, bytes, remote));
    node.finish(node.send(peer, {}, 2, FI_FENCE));
    node.finish(node.receive({}, 2));
    check_pattern(window.bytes, 2);
    pipe.send(node.statistic("shm_frames"));
    pipe.await();
}

// Passes what two traders say on to each other. Returns their addresses.
std::pair<Address, Address> broker(Child& first, Child& second) {
    const std::pair names{first.receive<Address>(), second.receive<Address>()};
    first.send(names.second);
    second.send(names.first);
    first.send(second.receive<Remote>());
    second.send(first.receive<Remote>());
    EXPECT_GT(first.receive<uint64_t>(), 0U);
    EXPECT_GT(second.receive<uint64_t>(), 0U);
    for (Child* child : {&first, &second}) child->notify();
    for (Child* child : {&first, &second}) child->join();
    return names;
}

// https://github.com/openucx/ucx/issues/8958
TEST(FieldOnShmBetweenProcesses, DeniedCrossMemoryCallsCostOnlySpeed) {
    for (const bool both : {false, true}) {
        const LogCapture log;
        // The second round makes sure that the calls are tried, whatever sizes the link uses them for.
        const Setting direct("FI_IBX_DIRECT_LIMIT", both ? "1k" : nullptr);
        const auto trader = [](bool denied) {
            return [denied](Pipe& pipe) {
                if (denied) deny_call(SYS_process_vm_readv);
                trade(pipe, 16 * kMiB);
            };
        };
        Child first(trader(true));
        Child second(trader(both));
        broker(first, second);
        EXPECT_LE(log.lines_with("").size(), 2U);
    }
}

TEST(PrivateMemoryOnShmOfProcesses, IsWrittenByNoOtherUnderAnySetting) {
    for (const char* method : {"read", "write", "copy"}) {
        for (const char* limit : {"auto", "0"}) {
            const Setting rendezvous("FI_IBX_RENDEZVOUS", method), direct("FI_IBX_DIRECT_LIMIT", limit);
            const auto trader = [](Pipe& pipe) {
                on_writing_by_pid(SECCOMP_RET_KILL_PROCESS);
                trade(pipe, kMiB);
            };
            Child first(trader);
            Child second(trader);
            broker(first, second);
        }
    }
}

// The sender is stopped with its message on offer, or would hang inside any write by pid.
TEST(PrivateMemoryOnShmOfProcesses, IsFreeAfterACloseThoughTheSenderIsFrozen) {
    const Setting rendezvous("FI_IBX_RENDEZVOUS", "write"), direct("FI_IBX_DIRECT_LIMIT", "0");
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "100ms");
    for (const bool stopped : {true, false}) {
        Bytes buffer(kMiB);
        Node node;
        Child sender([](Pipe& pipe) {
            on_writing_by_pid(SECCOMP_RET_USER_NOTIF); // Nobody answers.
            const Bytes message = pattern(kMiB, 1);
            Node node;
            node.outcome(node.send(meet(node, pipe), message, 1));
        });
        meet(node, sender);
        node.await_arrival(1);
        if (stopped) sender.stop();
        node.receive(buffer, 1);
        progress_for(50ms);
        node.endpoint.reset();

        fill(buffer, 2);
        sender.resume();
        sender.join();
        check_pattern(buffer, 2);
    }
}

bool write_file(const char* path, const std::string& text) {
    const Fd file(open(path, O_WRONLY | O_CREAT, 0600));
    return write(file.get(), text.data(), text.size()) == ssize_t(text.size());
}

// Keeps the user's id, and needs no privilege where user namespaces are allowed.
bool enter_namespaces(int kinds) {
    const std::string user = std::to_string(getuid());
    const std::string group = std::to_string(getgid());
    if (unshare(kinds) == 0) return true;
    return unshare(CLONE_NEWUSER | kinds) == 0 &&
           write_file("/proc/self/uid_map", user + " " + user + " 1") &&
           write_file("/proc/self/setgroups", "deny") &&
           write_file("/proc/self/gid_map", group + " " + group + " 1");
}

bool hide_behind_tmpfs(const char* path) {
    return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
           mount("tmpfs", path, "tmpfs", 0, "size=4k") == 0;
}

struct FieldOnShmInConfinedProcesses : testing::Test {
    void SetUp() override {
        Child probe([](Pipe& pipe) {
            pipe.send(enter_namespaces(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS) &&
                      hide_behind_tmpfs("/dev/shm"));
        });
        if (!probe.receive<bool>()) GTEST_SKIP() << "this machine allows no new namespaces";
    }
};

// https://github.com/openucx/ucx/issues/11546
TEST_F(FieldOnShmInConfinedProcesses, PeersWithTheSamePidInDifferentNamespacesTrade) {
    const auto trader = [](Pipe& pipe) {
        require(enter_namespaces(CLONE_NEWPID | CLONE_NEWIPC), "namespaces can be made");
        if (const pid_t pid = check_system(fork()); pid != 0) _exit(wait_for_exit(pid));
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        require(getpid() == 1, "both traders have one pid");
        trade(pipe, kLarge);
    };
    Child first(trader);
    Child second(trader);
    const auto [first_name, second_name] = broker(first, second);
    EXPECT_NE(first_name.text(), second_name.text());
}

size_t count_files(const char* path) {
    dirent** entries = nullptr;
    const long count = check_system(scandir(path, &entries, nullptr, nullptr));
    for (dirent* entry : std::span(entries, count)) std::free(entry);
    std::free(entries);
    return count - 2;
}

// https://github.com/ofiwg/libfabric/issues/6476
TEST_F(FieldOnShmInConfinedProcesses, AnAddressNeedsNoFileAndIsFreedByDeath) {
    const Address name = vacated_address();
    const auto occupant = [name](Pipe& pipe) {
        require(enter_namespaces(CLONE_NEWNS), "namespaces can be made");
        first_info(nullptr); // Loads the provider, which may lie under /tmp.
        require(hide_behind_tmpfs("/dev/shm") && hide_behind_tmpfs("/tmp"), "file systems can be mounted");
        require(write_file("/dev/shm/filler", std::string(4096, 'x')), "/dev/shm is filled");
        Node node({.source = name});
        const fi_addr_t parent = meet(node, pipe);
        node.finish(node.send(parent, {}, 1, FI_DELIVERY_COMPLETE));
        pipe.send(count_files("/dev/shm") + count_files("/tmp"));
        echo(node, parent, pipe);
    };
    for (int life = 0; life < 2; ++life) {
        Node node;
        Child child(occupant);
        const fi_addr_t to_child = meet(node, child);
        EXPECT_EQ(child.receive<size_t>(), 1U);
        round_trip(node, to_child, kLarge);

        const Node duplicate({.source = name, .enable = false});
        EXPECT_EQ(fi_enable(duplicate.ep()), -FI_EADDRINUSE);
    }
}

TEST(UsersOnShmInSeparateProcesses, DoNotReachEachOther) {
    if (getuid() != 0) GTEST_SKIP() << "only root can start another user's process";
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "100ms");
    Node node;
    Child other([](Pipe& pipe) {
        first_info(nullptr); // Loads the provider while its folder can be read.
        check_system(setuid(65534));
        Node node;
        EXPECT_NE(node.outcome(node.send(meet(node, pipe), {}, 1)).err, 0);
        pipe.await();
        EXPECT_EQ(node.statistic("shm_frames"), 0U);
    });
    EXPECT_NE(node.outcome(node.send(meet(node, other), {}, 1)).err, 0);
    other.notify();
    other.join();
    EXPECT_EQ(node.statistic("shm_frames"), 0U);
}

TEST(UsersOnVerbsInSeparateProcesses, UseTheAdapterAsTheyCannotShareMemory) {
    if (getuid() != 0) GTEST_SKIP() << "only root can start another user's process";
    const Setting link("FI_IBX_LINK", "auto");
    Node node;
    Child other([](Pipe& pipe) {
        // Only the user who opened an adapter may use it, so the provider loads later, with root's rights.
        check_system(prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP));
        check_system(setuid(65534));
        Node node;
        echo(node, meet(node, pipe), pipe);
    });
    round_trip(node, meet(node, other), kLarge);
    EXPECT_GT(node.statistic("verbs_frames"), 0U);
    EXPECT_EQ(node.statistic("shm_frames"), 0U);
    other.notify();
    other.join();
}

} // namespace
} // namespace ibx::test
