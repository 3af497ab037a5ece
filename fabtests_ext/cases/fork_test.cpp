// Processes that fork while they have endpoints open.
#include "cases/common.h"

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <atomic>

namespace ibx::test {
namespace {

// Runs a function in a forked copy of this process, and returns its exit status.
int in_fork(const std::function<int()>& body) {
    const pid_t pid = check_system(fork());
    if (pid != 0) return wait_for_exit(pid);
    set_watchdog(kPatience);
    try {
        _exit(body());
    } catch (const std::exception& failure) {
        std::fprintf(stderr, "in the fork: %s\n", failure.what());
        _exit(1);
    }
}

TEST(ForkedProcesses, SystemAndPopenLeaveTransfersUnharmedAndInheritNothing) {
    const auto count_inherited = [] {
        FILE* listing = popen("ls /proc/self/fd", "r");
        int lines = 0;
        for (int letter; (letter = std::fgetc(listing)) != EOF;) lines += letter == '\n';
        EXPECT_EQ(pclose(listing), 0);
        return lines;
    };
    const int inherited_before = count_inherited();
    Pair pair({.wait = FI_WAIT_FD});
    Bytes message = pattern(kLarge, 1);
    Bytes buffer(kLarge);
    Operation sent = pair.a.send(pair.to_b, message, 1);
    pair.b.await_arrival(1);
    EXPECT_EQ(std::system("exit 0"), 0);
    EXPECT_EQ(count_inherited(), inherited_before);
    finish_both(pair, sent, pair.b.receive(buffer, 1));
    check_pattern(buffer, 1);
}

TEST(ForkedProcesses, ThatLingerDoNotHoldUpOrFreezeTheParentsMemory) {
    Pair pair;
    std::optional<Mapping> message(kLarge);
    const Mapping buffer(kLarge);
    const auto transfer = [&](uint64_t seed) {
        fill(*message, seed);
        finish_both(pair, pair.a.send(pair.to_b, *message, 1), pair.b.receive(buffer, 1));
        check_pattern(buffer, seed);
    };
    transfer(1);
    int ends[2];
    check_system(pipe(ends));
    const Fd reader(ends[0]);
    Fd writer(ends[1]);
    const pid_t pid = check_system(fork());
    if (pid == 0) {
        char byte = 0;
        writer = Fd();
        _exit(int(read(reader.get(), &byte, 1)));
    }
    transfer(2);
    message.emplace(kLarge, message->data());
    transfer(3);
    writer = Fd();
    EXPECT_EQ(wait_for_exit(pid), 0);
}

TEST(ForkedProcesses, MayTouchAndCloseWhatTheyInherited) {
    Pair pair({.wait = FI_WAIT_UNSPEC});
    pair.warm_up();
    Window window(pair.a, kLarge, 1);
    const int status = in_fork([&] {
        fi_cq_tagged_entry entry;
        require(fi_tinject(pair.a.ep(), "", 0, pair.to_b, 1) < 0, "an inherited endpoint sends nothing");
        require(fi_cq_read(pair.a.cq.get(), &entry, 1) < 0, "an inherited queue gives nothing");
        require(fi_cq_sread(pair.a.cq.get(), &entry, 1, nullptr, 1) < 0, "an inherited queue gives nothing");
        window.region.mr.reset();
        pair.a.endpoint.reset();
        pair.a.cq.reset();
        pair.a.av.reset();
        pair.a.domain.reset();
        return 0;
    });
    EXPECT_EQ(status, 0);
    pair.warm_up();
    Bytes buffer(kLarge);
    pair.b.finish(pair.b.read(pair.to_a, buffer, window.remote));
    check_pattern(buffer, 1);
}

// Bounces numbered words between two nodes until told to stop. It allocates nothing, since a sanitizer's
// allocator may stay locked in the child of a thread that was using it.
void stream_until(const std::atomic<bool>& stop, Pair& pair, std::atomic<uint64_t>& number) {
    for (; !stop; ++number) {
        uint64_t sent = number;
        uint64_t got = 0;
        fi_cq_tagged_entry entry;
        check(fi_trecv(pair.b.ep(), &got, sizeof got, nullptr, pair.to_a, 1, 0, nullptr));
        check(fi_tinject(pair.a.ep(), &sent, sizeof sent, pair.to_b, 1));
        while (fi_cq_read(pair.b.cq.get(), &entry, 1) == -FI_EAGAIN) fi_cq_read(pair.a.cq.get(), nullptr, 0);
        require(got == sent, "the parent's traffic is unharmed");
    }
}

// A node fails the test if another link than the one asked for carries its frames.
int talk_from_fork() {
    Pair own;
    own.warm_up();
    exchange(own.a, own.to_b, own.b, kLarge);
    return 0;
}

std::string first_domain() { return first_info(hints_for({}).get())->domain_attr->name; }

// https://github.com/mercury-hpc/mercury/issues/428
TEST(FieldBetweenProcessesOnVerbs, ADaemonGetsTheAdapterThatItsParentFound) {
    for (const bool closes_descriptors : {false, true}) {
        Node server;
        const Address address = server.name();
        Child([=](Pipe&) {
            const Setting link("FI_IBX_LINK", "auto");
            const std::string domain = first_domain();
            if (check_system(fork()) != 0) return;
            set_watchdog(kPatience);
            setsid();
            if (closes_descriptors) closefrom(3);
            _exit(in_fork([&] {
                require(first_domain() == domain, "the daemon is offered the same domain");
                const Setting verbs("FI_IBX_LINK", "verbs");
                Node client;
                client.finish(client.send(client.insert(address), pattern(kLarge, 1), 1));
                return 0;
            }));
        }).join();
        Bytes buffer(kLarge);
        server.finish(server.receive(buffer, 1));
        check_pattern(buffer, 1);
    }
}

TEST(ForkedProcessesOnVerbs, ThatMayNotOpenTheAdapterAreToldSoAndCanAskForShm) {
    Child([](Pipe&) {
        const Setting link("FI_IBX_LINK", "auto");
        first_domain();
        const int status = in_fork([] {
            check_system(unshare(CLONE_NEWUSER | CLONE_NEWNS));
            check_system(mount("none", "/dev", "tmpfs", 0, nullptr));
            const LogCapture log;
            const Info hints = hints_for({});
            Info info;
            require(fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints.get(), out(info)) < 0,
                    "nothing is offered");
            require(!log.lines_with("before the fork").empty(), "a line says why");
            hints->domain_attr->name = strdup("shm");
            first_info(hints.get());
            const Setting shm("FI_IBX_LINK", "shm");
            return talk_from_fork();
        });
        EXPECT_EQ(status, 0);
    }).join();
}

// https://github.com/ofiwg/libfabric/issues/11068
TEST(FieldBetweenProcesses, AForkDuringTrafficCanOpenItsOwnEndpoints) {
    Pair pair({.threading = FI_THREAD_SAFE});
    exchange(pair.a, pair.to_b, pair.b, kLarge);
    std::atomic<bool> stop = false;
    std::atomic<uint64_t> number = 0;
    in_threads(2, [&](size_t role) {
        if (role == 0) return stream_until(stop, pair, number);
        for (size_t turn = 0; turn < scaled(2, 5, 200); ++turn) {
            const uint64_t before = number;
            EXPECT_NO_THROW(wait_until("the parent's traffic flows", [&] { return number > before + 10; }));
            EXPECT_EQ(in_fork(talk_from_fork), 0);
        }
        stop = true;
    });
    pair.warm_up();
}

} // namespace
} // namespace ibx::test
