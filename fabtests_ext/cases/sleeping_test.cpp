// Waits that sleep. Each ends by being woken; its timeout is a failure.
#include "cases/common.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

namespace ibx::test {
namespace {

// An application's own event loop around one queue or counter.
class EventLoop {
public:
    EventLoop(const Domain& domain, fid* waitable) : fabric_(domain.fabric.get()), waitable_(waitable) {
        int fd = -1;
        check(fi_control(waitable, FI_GETWAIT, &fd));
        epoll_event event{.events = EPOLLIN};
        check_system(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event));
    }

    bool may_sleep() {
        const int result = fi_trywait(fabric_, &waitable_, 1);
        return result != -FI_EAGAIN && check(result) == 0;
    }
    bool is_woken_within(int milliseconds) {
        epoll_event event{};
        return check_system(TEMP_FAILURE_RETRY(epoll_wait(epoll_.get(), &event, 1, milliseconds))) == 1;
    }
    void sleep() { require(!may_sleep() || is_woken_within(kPatienceMs), "the sleeper is woken"); }

private:
    fid_fabric* fabric_;
    fid* waitable_;
    Fd epoll_{epoll_create1(EPOLL_CLOEXEC)};
};

fi_cq_tagged_entry sleep_for_entry(Node& node) {
    fi_cq_tagged_entry entry;
    require(fi_cq_sread(node.cq.get(), &entry, 1, nullptr, kPatienceMs) == 1, "the sleeper gets its entry");
    return entry;
}

Completion loop_for_entry(Node& node, EventLoop& loop) {
    for (;; loop.sleep())
        if (const auto entry = read_entry(node.cq.get())) return *entry;
}

void dawdle(std::minstd_rand& random) {
    const auto end = Clock::now() + (random() % 4 == 0 ? random() % 100 : 0) * 1us;
    while (Clock::now() < end) {
    }
}

// What the kernel says of a thread, in this process or another.
struct ThreadStatus {
    explicit ThreadStatus(pid_t thread) {
        std::ifstream file("/proc/" + std::to_string(thread) + "/status");
        for (std::string field, value; file >> field >> std::ws && std::getline(file, value);) {
            if (field == "State:") asleep = value.starts_with('S');
            if (field == "voluntary_ctxt_switches:") sleeps = std::stoul(value);
        }
    }
    bool operator==(const ThreadStatus&) const = default;

    bool asleep = true; // or gone. A thread that only waits for a processor is neither.
    size_t sleeps = 0;
};

// Adds the threads that ibx has started. Their names tell them from a sanitizer's, which wake by themselves.
std::vector<pid_t> with_background_threads(std::vector<pid_t> threads) {
    const size_t given = threads.size();
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::getline(std::ifstream(task.path() / "comm"), name);
        if (name.starts_with("ibx ")) threads.push_back(std::stoi(task.path().filename()));
    }
    require(threads.size() > given, "the service thread is found by its name");
    return threads;
}

// Waits until the threads all sleep at one moment, so that none of them merely waits for another's lock.
// Returns how often they have fallen asleep since they started.
size_t await_sleep(const std::vector<pid_t>& threads, Where where = {}) {
    const auto look = [&] { return std::vector<ThreadStatus>(threads.begin(), threads.end()); };
    std::vector<ThreadStatus> seen;
    wait_until(
        "the threads sleep",
        [&] {
            seen = look();
            std::this_thread::sleep_for(2ms);
            return std::ranges::all_of(seen, &ThreadStatus::asleep) && seen == look();
        },
        where);
    size_t sleeps = 0;
    for (const ThreadStatus& status : seen) sleeps += status.sleeps;
    return sleeps;
}

// Runs sleep(0) to sleep(count - 1) on a thread each. Once they and ibx's own threads all sleep, it gives
// their ids to wake().
void wake_sleepers(size_t count, const std::function<void(size_t)>& sleep,
                   const std::function<void(const std::vector<pid_t>&)>& wake) {
    std::vector<pid_t> sleepers(count);
    std::atomic<size_t> started = 0, ended = 0;
    in_threads(count + 1, [&](size_t role) {
        if (role < count) {
            sleepers[role] = gettid();
            ++started;
            sleep(role);
            ++ended;
            return;
        }
        wait_until("the sleepers start", [&] { return started == count; });
        const std::vector<pid_t> threads = with_background_threads(sleepers);
        await_sleep(threads);
        EXPECT_EQ(ended, 0U) << "a wait ended before its thread was seen to sleep";
        wake(threads);
    });
}

enum class Way { kQueue, kCounter, kEventLoop };

void play_ping_pong(fi_ep_type type, Way way, uint64_t rounds) {
    Pair pair({.type = type, .wait = FI_WAIT_FD, .counted = way == Way::kCounter ? FI_RECV : 0});
    in_threads(2, [&](size_t side) {
        Node& node = side == 0 ? pair.a : pair.b;
        const fi_addr_t peer = side == 0 ? pair.to_b : pair.to_a;
        EventLoop loop(*node.domain, &node.cq->fid);
        std::minstd_rand random(side + 1);
        for (uint64_t round = 0; round < rounds; ++round) {
            uint64_t ball = 0;
            check(fi_trecv(node.ep(), &ball, sizeof ball, nullptr, peer, 1, 0, nullptr));
            if (side == 0) check(fi_tinject(node.ep(), &round, sizeof round, peer, 1));
            dawdle(random);
            if (way == Way::kCounter) check(fi_cntr_wait(node.counter(FI_RECV), round + 1, kPatienceMs));
            way == Way::kEventLoop ? void(loop_for_entry(node, loop)) : void(sleep_for_entry(node));
            require(ball == round, "each ball arrives in turn");
            dawdle(random);
            if (side == 1) check(fi_tinject(node.ep(), &round, sizeof round, peer, 1));
        }
    });
}

TEST(SleepingThreads, LoseNoWakeUpOnAQueue) {
    play_ping_pong(FI_EP_RDM, Way::kQueue, scaled(2000, 2000, 100'000));
}

TEST(SleepingThreads, LoseNoWakeUpOnACounter) {
    play_ping_pong(FI_EP_RDM, Way::kCounter, scaled(200, 1000, 100'000));
}

TEST(SleepingThreads, LoseNoWakeUpInTheirOwnEventLoops) {
    play_ping_pong(FI_EP_MSG, Way::kEventLoop, scaled(200, 1000, 100'000));
}

// https://github.com/openucx/ucx/issues/934
TEST(FieldThreads, ReturningCreditsWakeASleepingSender) {
    for (const char* window : {"2", "5", "32"}) {
        const Setting credits("FI_IBX_CREDITS", window);
        Pair pair({.tx_size = 16, .wait = FI_WAIT_FD});
        const size_t count = scaled(150, 600, 20000);
        const auto size_of = [](size_t number) { return number % 50 == 49 ? kLarge : number % 50 * 60; };
        const Bytes message = pattern(kLarge, 1);
        const auto stream = [&](EventLoop& loop) {
            size_t unfinished = 0;
            for (size_t number = 0; number < count || unfinished > 0;) {
                const long result = number == count ? -FI_EAGAIN
                                                    : fi_tsend(pair.a.ep(), message.data(), size_of(number),
                                                               nullptr, pair.to_b, number, nullptr);
                if (result != -FI_EAGAIN) {
                    check(result);
                    ++number;
                    ++unfinished;
                    continue;
                }
                check(-loop_for_entry(pair.a, loop).err);
                --unfinished;
            }
        };
        const auto drain = [&](EventLoop& loop) {
            Bytes buffer(kLarge);
            for (size_t number = 0; number < count; ++number) {
                pair.b.receive(buffer, 0, kAnyTag);
                const Completion entry = loop_for_entry(pair.b, loop);
                require(entry.tag == number && entry.len == size_of(number), "messages arrive in order");
                check_pattern(View(buffer).first(entry.len), 1);
            }
        };
        in_threads(2, [&](size_t side) {
            Node& node = side == 0 ? pair.a : pair.b;
            EventLoop loop(*node.domain, &node.cq->fid);
            side == 0 ? stream(loop) : drain(loop);
        });
    }
}

// The service thread may take the credits first, and no completion tells the sender.
TEST(Sleeping, RoomThatCameInTheBackgroundKeepsARefusedSenderAwake) {
    const Setting cap("FI_IBX_UNEXPECTED_MESSAGES", "8");
    Pair pair({.wait = FI_WAIT_FD});
    pair.warm_up();
    const Bytes message(8);
    const auto inject = [&] { return fi_tinject(pair.a.ep(), message.data(), message.size(), pair.to_b, 1); };
    size_t sent = 0;
    wait_until("the sender is pushed back", [&] {
        const bool told = pair.a.has_pushback("refuse_sends"); // A full queue would refuse it too.
        const bool accepted = inject() == 0;
        sent += accepted;
        return told && !accepted;
    });
    // A latecomer could bring the push-back on again.
    wait_until("all have arrived", [&] { return pair.b.statistic("unexpected_messages") == sent; });

    pair.a.pause();
    Bytes buffer(8);
    for (size_t i = 0; i < sent; ++i) pair.b.finish(pair.b.receive(buffer, 1));
    wait_until("the sender's domain has heard", [&] { return pair.a.has_pushback("none"); });
    EXPECT_FALSE(EventLoop(*pair.a.domain, &pair.a.cq->fid).may_sleep());
    EXPECT_EQ(inject(), 0);
}

TEST(Sleeping, ATimeoutIsWaitedOut) {
    const Node node({.wait = FI_WAIT_UNSPEC});
    fi_cq_tagged_entry entry;
    EXPECT_EQ(fi_cq_sread(node.cq.get(), &entry, 1, nullptr, 0), -FI_EAGAIN);
    const auto start = Clock::now();
    EXPECT_EQ(fi_cq_sread(node.cq.get(), &entry, 1, nullptr, 20), -FI_EAGAIN);
    EXPECT_GE(Clock::now() - start, 19ms);
}

TEST(Sleeping, NeedsAWaitObject) {
    const Node node;
    fi_cq_tagged_entry entry;
    int fd = -1;
    EXPECT_LT(fi_control(&node.cq->fid, FI_GETWAIT, &fd), 0);
    EXPECT_LT(fi_cq_sread(node.cq.get(), &entry, 1, nullptr, 0), 0);
}

TEST(Sleeping, TrywaitRefusesWhileAnEntryWaitsAndTheFdThenRests) {
    Pair pair({.wait = FI_WAIT_FD});
    EventLoop loop(*pair.b.domain, &pair.b.cq->fid);
    Operation received = pair.b.receive({}, 1);
    pair.a.finish(pair.a.send(pair.to_b, {}, 1, FI_DELIVERY_COMPLETE));
    EXPECT_FALSE(loop.may_sleep());
    pair.b.finish(received);
    wait_until("the fd rests", [&] { return loop.may_sleep() && !loop.is_woken_within(5); });
}

TEST(Sleeping, CompletionsMadeInSoftwareWakeTheFd) {
    Node node({.wait = FI_WAIT_FD});
    EventLoop loop(*node.domain, &node.cq->fid);
    Operation received = node.receive({}, 1);
    wait_until("it may sleep", [&] { return loop.may_sleep(); });
    check(fi_cancel(&node.ep()->fid, received));
    EXPECT_TRUE(loop.is_woken_within(kPatienceMs));
    EXPECT_EQ(node.outcome(received).err, FI_ECANCELED);

    received = node.receive({}, 1);
    wait_until("it may sleep", [&] { return loop.may_sleep(); });
    node.inject(node.insert(node.name()), {}, 1);
    EXPECT_TRUE(loop.is_woken_within(kPatienceMs));
    node.finish(received);

    wait_until("it may sleep", [&] { return loop.may_sleep(); });
    check(fi_cq_signal(node.cq.get()));
    EXPECT_TRUE(loop.is_woken_within(kPatienceMs));
}

TEST(Sleeping, ConnectionEventsWakeAnEventQueue) {
    Listener listener({.type = FI_EP_MSG, .wait = FI_WAIT_FD});
    EventLoop loop(*listener.domain, &listener.eq->fid);
    EXPECT_TRUE(loop.may_sleep());
    Node client({.type = FI_EP_MSG});
    const Address name = listener.name();
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    EXPECT_TRUE(loop.is_woken_within(kPatienceMs));

    const auto server = listener.endpoint_for(expect_event(listener.eq.get(), FI_CONNREQ));
    check(fi_accept(server->ep(), nullptr, 0));
    const auto sleep_for_event = [](const Node& node) {
        uint32_t type = 0;
        fi_eq_cm_entry entry;
        check(fi_eq_sread(node.eq.get(), &type, &entry, sizeof entry, kPatienceMs, 0));
        return type;
    };
    EXPECT_EQ(sleep_for_event(client), FI_CONNECTED);
    EXPECT_EQ(sleep_for_event(*server), FI_CONNECTED);
    check(fi_shutdown(client.ep(), 0));
    EXPECT_EQ(sleep_for_event(*server), FI_SHUTDOWN);
}

TEST(SleepingThreads, AreWokenBySignalsAndByCountsFromOtherThreads) {
    Node node({.threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC, .counted = FI_SEND});
    const auto sleep = [&](size_t role) {
        if (role == 0) return void(check(fi_cntr_wait(node.counter(FI_SEND), 3, -1)));
        fi_cq_tagged_entry entry;
        const ssize_t result = fi_cq_sread(node.cq.get(), &entry, 1, nullptr, -1);
        EXPECT_TRUE(result == -FI_EAGAIN || result == -FI_ECANCELED) << result;
    };
    wake_sleepers(2, sleep, [&](const auto&) {
        check(fi_cq_signal(node.cq.get()));
        check(fi_cntr_add(node.counter(FI_SEND), 3));
    });
}

TEST(SleepingThreads, AreAllWokenByOneSignal) {
    Node node({.threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC});
    const auto sleep = [&](size_t) {
        fi_cq_tagged_entry entry;
        EXPECT_EQ(fi_cq_sread(node.cq.get(), &entry, 1, nullptr, -1), -FI_EAGAIN);
    };
    wake_sleepers(4, sleep, [&](const auto&) { check(fi_cq_signal(node.cq.get())); });
}

TEST(SleepingThreads, ShareAQueueWithoutLosingAWakeUp) {
    Pair pair({.threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC});
    constexpr size_t kSleepers = 3;
    const size_t each = scaled(30, 200, 10000);
    in_threads(kSleepers + 1, [&](size_t role) {
        std::minstd_rand random(1);
        for (size_t count = 0; role == kSleepers && count < kSleepers * each; ++count) {
            pair.a.inject(pair.to_b, {}, 1);
            dawdle(random);
        }
        for (size_t count = 0; role < kSleepers && count < each; ++count) {
            check(fi_trecv(pair.b.ep(), nullptr, 0, nullptr, pair.to_a, 1, 0, nullptr));
            sleep_for_entry(pair.b);
        }
    });
}

// A thread that spins never sleeps, and one that polls on a timer wakes too often. Load causes neither. The
// count includes the service thread, which looks after the peers' domain too.
TEST(SleepingThreadsNatively, StayAsleepBesideSixtyFourIdlePeers) {
    constexpr size_t kMostWakeUpsPerSecond = 30; // Upkeep takes a few, and a 10 ms tick would take 100.
    Node sleeper({.wait = FI_WAIT_UNSPEC});
    const Node first;
    std::deque<Node> peers;
    for (size_t count = 0; count < 64; ++count) {
        Node& peer = peers.emplace_back(first.domain, Options{});
        peer.pause();
        exchange(peer, peer.insert(sleeper.name()), sleeper, kSmall);
    }
    sleeper.receive({}, 1);
    const auto watch = [&](const std::vector<pid_t>& threads) {
        // Tidying up after the traffic may take the first of these seconds.
        for (const auto deadline = Clock::now() + kPatience / 2;;) {
            const auto start = Clock::now();
            const size_t before = await_sleep(threads);
            std::this_thread::sleep_for(1s);
            const size_t wake_ups = await_sleep(threads) - before;
            const size_t allowed = kMostWakeUpsPerSecond * (Clock::now() - start) / 1s;
            std::printf("the threads woke %zu times, and %zu are allowed\n", wake_ups, allowed);
            if (wake_ups <= allowed) break;
            require(Clock::now() < deadline, "the threads come to rest");
        }
        peers.back().inject(0, {}, 1);
    };
    wake_sleepers(
        1, [&](size_t) { sleep_for_entry(sleeper); }, watch);
}

TEST(SleepingProcesses, AreWokenByAPeersDeath) {
    Node node({.wait = FI_WAIT_FD});
    Partner victim(node, {}, echo);
    round_trip(node, victim.address, kSmall);
    EventLoop loop(*node.domain, &node.cq->fid);
    node.receive({}, 1, 0, victim.address);
    wait_until("it may sleep", [&] { return loop.may_sleep(); });
    victim.kill();
    EXPECT_TRUE(loop.is_woken_within(kPatienceMs));
    EXPECT_NE(loop_for_entry(node, loop).err, 0);
}

TEST(SleepingOnShmProcesses, RideOutSignalsAndMayExitWithEverythingOpen) {
    Node node;
    Partner sleeper(node, {.wait = FI_WAIT_UNSPEC}, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        std::signal(SIGUSR1, [](int) {});
        node.finish(node.send(parent, {}, 1, FI_DELIVERY_COMPLETE));
        node.receive({}, 1);
        pipe.notify();
        fi_cq_tagged_entry entry;
        require(retry([&] { return fi_cq_sread(node.cq.get(), &entry, 1, nullptr, kPatienceMs); }) == 1,
                "the entry comes");
        std::exit(0);
    });
    sleeper.await();
    for (int count = 0; count < 5; ++count) {
        await_sleep({sleeper.pid()});
        check_system(kill(sleeper.pid(), SIGUSR1));
    }
    node.inject(sleeper.address, {}, 1);
    sleeper.join();
}

} // namespace
} // namespace ibx::test
