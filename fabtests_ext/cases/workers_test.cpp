// Endpoints of one domain that share no queue or counter, and so progress on workers of their own.
#include "cases/common.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

namespace ibx::test {
namespace {

constexpr Options kSafe{.threading = FI_THREAD_SAFE, .wait = FI_WAIT_FD};
constexpr Options kUnbound{.threading = FI_THREAD_SAFE, .wait = FI_WAIT_FD, .enable = false};

// An endpoint that reports to queues of other nodes.
struct Guest {
    Guest(const Node& transmits_to, const Node& receives_to) {
        Domain& domain = *transmits_to.domain;
        check(fi_endpoint(domain.domain.get(), domain.info.get(), out(ep), nullptr));
        check(fi_ep_bind(ep.get(), &receives_to.cq->fid, FI_RECV));
        check(fi_ep_bind(ep.get(), &transmits_to.av->fid, 0));
        check(fi_ep_bind(ep.get(), &transmits_to.cq->fid, FI_TRANSMIT));
        check(fi_enable(ep.get()));
    }

    Owned<fid_ep> ep;
};

// The service thread moves no data here, so all progress comes from the test's own calls.
class WorkerThreads : public testing::Test {
protected:
    static std::shared_ptr<Domain> open_domain(const Options& options = kSafe) {
        return std::make_shared<Domain>(first_info(hints_for(options).get()));
    }

    const Setting workers{"FI_IBX_WORKERS", "4"};
    const Setting no_standby{"FI_IBX_PROGRESS_INTERVAL", "1000s"};
    const std::shared_ptr<Domain> domain = open_domain();
};

TEST_F(WorkerThreads, EachGroupGetsOneUpToTheLimitAndOneThatFallsEmptyIsUsedAgain) {
    std::optional<Node> nodes[5];
    for (int i = 0; i < 5; ++i) EXPECT_EQ(worker_of(nodes[i].emplace(domain, kSafe).ep()), i % 4);
    EXPECT_EQ(worker_of(Guest(*nodes[2], *nodes[2]).ep.get()), 2);
    nodes[3].reset();
    EXPECT_EQ(worker_of(nodes[3].emplace(domain, kSafe).ep()), 3);
}

TEST_F(WorkerThreads, ThreadDomainHasOnlyOne) {
    Node first;
    EXPECT_EQ(worker_of(Node(first.domain, {}).ep()), 0);
}

TEST_F(WorkerThreads, ALowLimitOnOpenFilesLeavesOnlyOne) {
    const Setting automatic("FI_IBX_WORKERS", nullptr);
    rlimit usual{};
    check_system(getrlimit(RLIMIT_NOFILE, &usual));
    const rlimit few{500, usual.rlim_max};
    check_system(setrlimit(RLIMIT_NOFILE, &few));
    Node first(kSafe);
    check_system(setrlimit(RLIMIT_NOFILE, &usual));
    EXPECT_EQ(worker_of(Node(first.domain, kSafe).ep()), 0);
}

TEST_F(WorkerThreads, ACounterMakesAGroupToo) {
    Node first(domain, kSafe);
    Node counted(domain, {.threading = FI_THREAD_SAFE, .counted = FI_SEND});
    Node last(domain, kUnbound);
    check(fi_ep_bind(last.ep(), &counted.counter(FI_SEND)->fid, FI_SEND));
    check(fi_enable(last.ep()));
    EXPECT_EQ(worker_of(last.ep()), 1);
    exchange(last, last.insert(first.name()), first, kLarge);
    expect_count(counted.counter(FI_SEND), 1);
}

TEST_F(WorkerThreads, AnEndpointKeepsTheNameAndOptionsThatItHadBeforeItWasEnabled) {
    Node first(domain, kSafe), second(domain, kUnbound);
    const fi_addr_t to_second = first.insert(second.name());
    size_t least = 12'345, size = sizeof least;
    check(fi_setopt(&second.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, size));
    check(fi_enable(second.ep()));
    EXPECT_EQ(worker_of(second.ep()), 1);
    least = 0;
    check(fi_getopt(&second.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, &size));
    EXPECT_EQ(least, 12'345U);
    exchange(first, to_second, second, kLarge);
}

// The sweep alone would need a second for each step.
TEST_F(WorkerThreads, PollingOneQueueProgressesTheThreadsOtherEndpoints) {
    Node initiator(domain, {.threading = FI_THREAD_SAFE, .counted = FI_READ}), target(domain, kSafe);
    target.pause();
    const fi_addr_t to = initiator.insert(target.name());
    for (uint64_t turn = 0; turn < 200; ++turn) {
        const Bytes message = pattern(kSmall, turn);
        Bytes buffer(kSmall);
        Operation received = target.receive(buffer, turn);
        initiator.finish(initiator.send(to, message, turn, FI_MATCH_COMPLETE));
        target.finish(received);
        check_pattern(buffer, turn);
    }
}

TEST_F(WorkerThreads, ASleeperLeavesItsOtherEndpointsToTheServiceThread) {
    Node sleeper(domain, kSafe), other(domain, kSafe), remote(kSafe);
    const fi_addr_t to_sleeper = remote.insert(sleeper.name()), to_other = remote.insert(other.name());
    Bytes buffer(kSmall);
    for (uint64_t turn = 0; turn < 50; ++turn) {
        other.receive(buffer, 1);
        sleeper.receive({}, 2);
        const std::jthread peer([&] {
            const Driven driven(remote.cq.get());
            std::this_thread::sleep_for(1ms);
            const Bytes message = pattern(kSmall, turn);
            remote.finish(remote.send(to_other, message, 1, FI_MATCH_COMPLETE));
            remote.finish(remote.send(to_sleeper, {}, 2, FI_TRANSMIT_COMPLETE));
        });
        fi_cq_tagged_entry entry;
        ASSERT_EQ(fi_cq_sread(sleeper.cq.get(), &entry, 1, nullptr, kPatienceMs), 1);
        ASSERT_EQ(fi_cq_sread(other.cq.get(), &entry, 1, nullptr, kPatienceMs), 1);
        check_pattern(buffer, turn);
    }
}

TEST_F(WorkerThreads, AThreadThatSleptBeforeTheQueueHadAnEndpointIsWoken) {
    Node first(domain, kSafe), late(domain, kUnbound), remote(kSafe);
    late.pause();
    fi_cq_tagged_entry entry{};
    std::jthread sleeper([&] { EXPECT_EQ(fi_cq_sread(late.cq.get(), &entry, 1, nullptr, kPatienceMs), 1); });
    std::this_thread::sleep_for(20ms);
    check(fi_enable(late.ep()));
    late.receive({}, 7);
    first.pause();
    remote.finish(remote.send(remote.insert(late.name()), {}, 7, FI_MATCH_COMPLETE));
    sleeper.join();
    EXPECT_EQ(entry.tag, 7U);
}

TEST_F(WorkerThreads, AnEndpointMayJoinTwoGroupsThatAreBusy) {
    Node left(domain, kSafe), right(domain, kSafe), third(domain, kSafe), remote(kSafe);
    Node* const nodes[] = {&left, &right, &third};
    const fi_addr_t to_remote = left.insert(remote.name());
    std::optional<Guest> guests[2];
    std::atomic<int> turns = 0;
    std::atomic<bool> joined = false;
    in_threads(4, [&](size_t index) {
        if (index == 3) {
            wait_until("traffic", [&] { return turns > 6; });
            guests[0].emplace(left, right);
            guests[1].emplace(left, third);
            joined = true;
            return;
        }
        Node& node = *nodes[index];
        Node partner(kSafe);
        const Driven driven(node.cq.get());
        const fi_addr_t to = partner.insert(node.name());
        for (int after = 0; after < 20; after += joined, ++turns)
            exchange(partner, to, node, turns % 2 ? kSmall : kLarge);
    });

    // It lives with the queue of its receives, and only the other is read.
    fid_ep* guest = guests[0]->ep.get();
    EXPECT_EQ(worker_of(guest), worker_of(right.ep()));
    for (Node* node : nodes) node->pause();
    for (uint64_t turn = 0; turn < 50; ++turn) {
        const Bytes message = pattern(kLarge, turn);
        Bytes buffer(kLarge);
        check(fi_tsend(guest, message.data(), kLarge, nullptr, to_remote, turn, &buffer));
        const std::jthread peer([&] {
            const Driven driven(remote.cq.get());
            std::this_thread::sleep_for(1ms);
            remote.finish(remote.receive(buffer, turn));
            check_pattern(buffer, turn);
        });
        fi_cq_tagged_entry entry;
        if (turn % 2 == 0) {
            ASSERT_EQ(fi_cq_sread(left.cq.get(), &entry, 1, nullptr, kPatienceMs), 1);
        } else {
            ASSERT_EQ(retry([&] { return fi_cq_read(left.cq.get(), &entry, 1); }), 1);
        }
        EXPECT_EQ(entry.op_context, &buffer);
    }
}

TEST_F(WorkerThreads, AddressesAndRegionsChangeWhileOthersMoveData) {
    Node first(domain, kSafe);
    std::optional<Node> nodes[2];
    for (auto& node : nodes) node.emplace(domain, kSafe);
    std::atomic<int> running = 2;
    const Address stranger = vacated_address();
    in_threads(3, [&](size_t index) {
        if (index == 2) {
            do {
                const Window window(first, kSmall);
                fi_addr_t address = first.insert(stranger);
                check(fi_av_remove(first.av.get(), &address, 1, 0));
                std::this_thread::sleep_for(200us);
            } while (running > 0);
            return;
        }
        const std::shared_ptr<void> done(nullptr, [&](void*) { --running; });
        Node& node = *nodes[index];
        const Driven driven(node.cq.get());
        for (size_t turn = 0; turn < scaled(2, 6, 200); ++turn) {
            Owned<fid_ep> ep;
            check(fi_endpoint(domain->domain.get(), domain->info.get(), out(ep), nullptr));
            check(fi_ep_bind(ep.get(), &first.av->fid, 0));
            check(fi_ep_bind(ep.get(), &node.cq->fid, FI_TRANSMIT | FI_RECV));
            check(fi_enable(ep.get()));
            const Window window(node, kLarge, turn);
            Bytes buffer(kLarge);
            fi_addr_t from = first.insert(node.name());
            node.finish(node.start([&](Operation read) {
                return fi_read(ep.get(), buffer.data(), kLarge, nullptr, from, window.remote.address,
                               window.remote.key, read);
            }));
            check_pattern(buffer, turn);
            check(fi_av_remove(first.av.get(), &from, 1, 0));
        }
    });
}

TEST_F(WorkerThreads, ARegionsCounterCountsTheWritesThatEachServes) {
    constexpr Options kCounting{.more_caps = FI_RMA_EVENT, .threading = FI_THREAD_SAFE};
    constexpr uint64_t kWrites = 100;
    Node left(kCounting), right(left.domain, kCounting);
    Node* const targets[] = {&left, &right};
    const Owned<fid_cntr> counter = left.domain->open_counter();
    Window window(left, 2 * kSmall);
    check(fi_mr_bind(window.region.mr.get(), &counter->fid, FI_REMOTE_WRITE));
    in_threads(3, [&](size_t index) {
        if (index == 2)
            return static_cast<void>(check(fi_cntr_wait(counter.get(), 2 * kWrites, kPatienceMs)));
        Node writer(kCounting);
        const Driven driven(targets[index]->cq.get());
        const fi_addr_t to = writer.insert(targets[index]->name());
        const Bytes bytes = pattern(kSmall, index);
        std::this_thread::sleep_for(index *
                                    50ms); // so that the last come by the worker that the waiter ignores
        for (uint64_t turn = 0; turn < kWrites; ++turn)
            writer.finish(writer.write(to, bytes, window.remote + index * kSmall, FI_DELIVERY_COMPLETE));
    });
    EXPECT_EQ(fi_cntr_read(counter.get()), 2 * kWrites);
}

TEST_F(WorkerThreads, APollSetAndTrywaitCoverSeveral) {
    Node left(domain, kSafe), right(domain, kSafe), remote(kSafe);
    Owned<fid_poll> set;
    check(fi_poll_open(domain->domain.get(), nullptr, out(set)));
    for (Node* node : {&left, &right}) {
        check(fi_poll_add(set.get(), &node->cq->fid, 0));
        exchange(remote, remote.insert(node->name()), *node, kSmall);
        node->pause();
    }
    for (const fi_addr_t to : {0, 1}) {
        Node& node = to == 0 ? left : right;
        Operation received = node.receive({}, 1);
        remote.inject(to, {}, 1);
        void* contexts[2];
        wait_until("fi_poll reports it", [&] { return check(fi_poll(set.get(), contexts, 2)) == 1; });
        node.finish(received);

        received = node.receive({}, 2);
        fid* queues[] = {&left.cq->fid, &right.cq->fid};
        pollfd wakeup{.events = POLLIN};
        check(fi_control(&node.cq->fid, FI_GETWAIT, &wakeup.fd));
        post([&] { return fi_trywait(domain->fabric.get(), queues, 2); });
        remote.inject(to, {}, 2);
        EXPECT_EQ(poll(&wakeup, 1, kPatienceMs), 1);
        node.finish(received);
    }
    for (Node* node : {&left, &right}) check(fi_poll_del(set.get(), &node->cq->fid, 0));
}

std::optional<long> writes_of_this_thread() {
    std::ifstream counts("/proc/thread-self/io");
    std::string name;
    for (long count = 0; counts >> name >> count;) {
        if (name == "syscw:") return count;
    }
    return std::nullopt;
}

TEST_F(WorkerThreads, TrywaitWakesTheServiceThreadForNoneThatItWatches) {
    Node left(domain, kSafe), right(domain, kSafe);
    // Traffic shows the service thread that both are polled, so it stops watching their links.
    const fi_addr_t to_right = left.insert(right.name());
    for (int turn = 0; turn < 10; ++turn, std::this_thread::sleep_for(1ms))
        exchange(left, to_right, right, kSmall);
    fid* queues[] = {&left.cq->fid, &right.cq->fid};
    const std::optional<long> before = writes_of_this_thread();
    if (!before) GTEST_SKIP() << "the kernel does not count system calls";
    EXPECT_EQ(fi_trywait(domain->fabric.get(), queues, 2), 0);
    EXPECT_EQ(writes_of_this_thread(), before);
}

TEST_F(WorkerThreads, MembersOfASharedContextStayWithItWhereverTheirQueuesAre) {
    constexpr Options kUntagged{.caps = FI_MSG, .threading = FI_THREAD_SAFE};
    Node first(kUntagged), second(first.domain, kUntagged), remote(kUntagged);
    Owned<fid_ep> context, member;
    check(fi_srx_context(first.domain->domain.get(), nullptr, out(context), nullptr));
    Bytes buffer(kLarge);
    check(fi_recv(context.get(), buffer.data(), kLarge, nullptr, FI_ADDR_UNSPEC, &buffer));
    check(fi_endpoint(first.domain->domain.get(), first.domain->info.get(), out(member), nullptr));
    check(fi_ep_bind(member.get(), &second.cq->fid, FI_TRANSMIT | FI_RECV));
    check(fi_ep_bind(member.get(), &second.av->fid, 0));
    check(fi_ep_bind(member.get(), &context->fid, 0));
    check(fi_enable(member.get()));
    EXPECT_EQ(worker_of(member.get()), 0);

    const Bytes message = pattern(kLarge, 1);
    const fi_addr_t to = remote.insert(Address::of(&member->fid));
    remote.finish(remote.start(
        [&](Operation send) { return fi_send(remote.ep(), message.data(), kLarge, nullptr, to, send); }));
    second.finish(&buffer);
    check_pattern(buffer, 1);
}

TEST_F(WorkerThreads, EachAcceptedEndpointMayHaveItsOwn) {
    constexpr Options kConnected{.type = FI_EP_MSG, .threading = FI_THREAD_SAFE};
    const Setting standby("FI_IBX_PROGRESS_INTERVAL", nullptr);
    Listener listener(kConnected);
    std::optional<Node> clients[3];
    std::unique_ptr<Node> servers[3];
    for (int i = 0; i < 3; ++i) {
        servers[i] = connect(clients[i].emplace(kConnected), listener, listener.name());
        EXPECT_EQ(worker_of(servers[i]->ep()), i);
    }
    in_threads(3, [&](size_t i) {
        const Driven driven[] = {Driven(clients[i]->cq.get()), Driven(servers[i]->cq.get())};
        exchange(*clients[i], 0, *servers[i], kLarge);
        exchange(*servers[i], 0, *clients[i], kSmall);
    });
}

TEST(WorkerProcesses, AForkedChildIsRefusedByEach) {
    const Setting workers("FI_IBX_WORKERS", "2");
    Node first(kSafe), second(first.domain, kSafe);
    exchange(first, first.insert(second.name()), second, kSmall);
    const pid_t child = check_system(fork());
    if (child == 0) {
        bool refused = fi_tinject(first.ep(), nullptr, 0, 0, 0) == -FI_EOPBADSTATE;
        for (int turn = 0; turn < 20; ++turn)
            refused &= fi_cq_read(second.cq.get(), nullptr, 0) == -FI_EOPBADSTATE;
        _exit(refused ? 0 : 1);
    }
    EXPECT_EQ(wait_for_exit(child), 0);
    exchange(first, 0, second, kLarge);
}

} // namespace
} // namespace ibx::test
