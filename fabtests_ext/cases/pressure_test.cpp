// More traffic, and more connections at once, than there is room for.
#include "cases/common.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace ibx::test {
namespace {

void fill_both_ways_then_drain(const Options& options) {
    const Setting limit("FI_IBX_EAGER_LIMIT", "1k");
    const Setting interval("FI_IBX_PROGRESS_INTERVAL",
                           "600s"); // or the service thread may keep up with the sender
    Pair pair(options);
    pair.warm_up();
    const auto size_of = [](size_t number) { return number % 3 == 0 ? 5 * kKiB : kSmall; };
    const Payload message(5 * kKiB, 1);
    Node* const nodes[] = {&pair.a, &pair.b};
    std::vector<Payload> buffers[2];
    for (size_t side = 0; side < 2; ++side) {
        long result = 0;
        for (size_t number = 0; result == 0; ++number) {
            result = fi_tsend(nodes[side]->ep(), message.data(), size_of(number),
                              nodes[side]->descriptor(message), 0, number, nullptr);
            if (result == 0) buffers[1 - side].emplace_back(size_of(number));
            ASSERT_LT(number, 100'000U);
        }
        ASSERT_EQ(result, -FI_EAGAIN);
    }
    for (size_t side = 0; side < 2; ++side)
        for (Payload& buffer : buffers[side]) nodes[side]->receive(buffer, 0, kAnyTag);
    for (Node* node : nodes)
        for (size_t count = 0; count < buffers[0].size() + buffers[1].size(); ++count)
            ASSERT_EQ(node->next().err, 0);
    for (const auto& side : buffers)
        for (const Payload& buffer : side) check_pattern(buffer, 1);
}

// https://github.com/ofiwg/libfabric/pull/6537
TEST(Field, TwoSendersThatAreBothFullStillFinish) {
    fill_both_ways_then_drain({.tx_size = scaled(128, 0, 0)});
    const Setting credits("FI_IBX_CREDITS", "2");
    const Setting buffers("FI_IBX_RECEIVE_BUFFERS", "strict");
    fill_both_ways_then_drain({.tx_size = 1, .rx_size = 1, .cq_size = 1});
    fill_both_ways_then_drain({.type = FI_EP_MSG, .tx_size = 16});
}

// Offers numbered messages that nobody has asked for, and takes them in order afterwards.
class Flood {
public:
    Flood(size_t size, size_t count, const Options& options = {})
        : pair(options), count_(count), buffer_(size) {
        for (uint64_t seed = 0; seed < 61; ++seed) messages_.emplace_back(size, seed);
    }

    // Offers until the sender has been told to hold back, and returns when all that it accepted have arrived.
    void offer_until_pushback(const char* level) {
        offer_until("the sender is pushed back", [&] { return pair.a.has_pushback(level); });
    }

    // Returns when every message has arrived, whole or as an envelope.
    void offer_all() {
        offer_until("every send is accepted", [&] { return offered_ == count_; });
    }

    // With nothing left on its way, only the push-back can be what refuses the sender.
    [[nodiscard]] bool is_refused() { return !offer_one(); }

    void drain() {
        for (size_t number = 0; number < count_; ++number) {
            check(fi_trecv(pair.b.ep(), buffer_.data(), buffer_.size(), pair.b.descriptor(buffer_), 0, 0,
                           kAnyTag, this));
            wait_until("the next message arrives", [&] {
                if (offered_ < count_) offer_one();
                return pair.b.has_finished(this);
            });
            require(pair.b.finish(this).tag == number, "messages arrive in order");
            check_pattern(buffer_, number % messages_.size());
        }
        wait_until("every send completes", [&] { return reap() == count_; });
    }

    [[nodiscard]] size_t offered() const { return offered_; }
    [[nodiscard]] uint64_t held_bytes() const { return pair.b.statistic("unexpected_bytes"); }

    Pair pair;

private:
    // The receiver is driven only while the sender is refused, so as much as possible is on its way.
    void offer_until(const char* what, const std::function<bool()>& done) {
        while (!done()) wait_until(what, [&] { return (offered_ < count_ && offer_one()) || done(); });
        for (size_t arrived = 0; arrived < offered_;) {
            const size_t before = arrived;
            wait_until("more of the flood arrives",
                       [&] { return (arrived = pair.b.statistic("unexpected_messages")) > before; });
        }
    }

    bool offer_one() {
        reap();
        const Payload& message = messages_[offered_ % messages_.size()];
        const long result = fi_tsend(pair.a.ep(), message.data(), message.size(), pair.a.descriptor(message),
                                     0, offered_, nullptr);
        if (result == -FI_EAGAIN) return false;
        check(result);
        ++offered_;
        return true;
    }

    size_t reap() {
        for (; const auto entry = read_entry(pair.a.cq.get()); ++completed_) check(-entry->err);
        return completed_;
    }

    size_t count_;
    size_t offered_ = 0;
    size_t completed_ = 0;
    std::vector<Payload> messages_;
    Payload buffer_;
};

// https://github.com/ofiwg/libfabric/issues/6855
TEST(Field, AFloodStaysWithinTheBudgetAndArrivesInOrder) {
    const size_t budget = scaled(kMiB / 2, 2 * kMiB, 256 * kMiB);
    const Setting setting("FI_IBX_UNEXPECTED_BYTES", std::to_string(budget).c_str());
    Flood flood(4 * kKiB, 10 * budget / (4 * kKiB), {.tx_size = 64});
    flood.pair.warm_up();
    flood.offer_until_pushback("envelopes_only");
    const uint64_t held = flood.held_bytes();
    EXPECT_GE(held, budget / 4 * 3); // The last quarter is kept for inject-sized payloads.
    // What was on its way by then still has to be taken: the link's windows, and the sender's short queue.
    EXPECT_LE(held, budget + 2 * kMiB);
    flood.offer_all();
    EXPECT_EQ(flood.held_bytes(), held);
    flood.drain();
    EXPECT_EQ(flood.held_bytes(), 0U);
}

TEST(Flood, PastTheBudgetALaterMessageCanStillMatch) {
    const Setting setting("FI_IBX_UNEXPECTED_BYTES", "64k");
    Flood flood(4 * kKiB, 100);
    flood.offer_until_pushback("envelopes_only");
    flood.offer_all();
    EXPECT_GE(flood.held_bytes(), 48 * kKiB);
    flood.pair.a.inject(flood.pair.to_b, {}, 1000);
    flood.pair.b.finish(flood.pair.b.receive({}, 1000));
    flood.drain();
}

// Payloads that were on their way when the budget ran out must not close the door on the awaited message.
TEST(Flood, FromManySendersAtOnceStillLetsALaterMessageMatch) {
    const Setting setting("FI_IBX_UNEXPECTED_BYTES", "32k");
    Node receiver;
    const Node first;
    std::deque<Node> senders;
    for (int count = 0; count < 4; ++count) {
        Node& sender = senders.emplace_back(first.domain, Options{});
        exchange(sender, sender.insert(receiver.name()), receiver, kSmall);
    }
    const Payload message(4 * kKiB, 1);
    const auto all_have = [&](const char* level) {
        return std::ranges::all_of(senders, [&](const Node& sender) { return sender.has_pushback(level); });
    };
    Payload buffer(message.size());
    // A round counts only if the service thread did not stop the senders short of the budget.
    wait_until("the payloads overrun the budget", [&] {
        wait_until("the senders are free", [&] { return all_have("none"); });
        for (Node& sender : senders)
            for (int count = 0; count < 8; ++count) sender.send(0, message, 1);
        wait_until("all have arrived", [&] { return receiver.statistic("unexpected_messages") == 32; });
        const bool overrun = receiver.statistic("unexpected_bytes") > 32 * kKiB;
        wait_until("the senders are asked for envelopes", [&] { return all_have("envelopes_only"); });
        for (Node& sender : senders) exchange(sender, 0, receiver, kSmall);
        for (int count = 0; count < 32; ++count) receiver.finish(receiver.receive(buffer, 1));
        return overrun;
    });
}

// Sends that were accepted still go, so the sender's queue is kept far below the bound.
TEST(Flood, OfInjectsIsHeldToTheBudgetToo) {
    const Setting setting("FI_IBX_UNEXPECTED_BYTES", "64k");
    Flood flood(kKiB, scaled(1200, 5000, 500'000), {.tx_size = 64});
    flood.pair.warm_up();
    flood.offer_until_pushback("refuse_sends");
    EXPECT_GE(flood.held_bytes(), 64 * kKiB);
    EXPECT_LT(flood.held_bytes(), kMiB);
    EXPECT_TRUE(flood.is_refused());
    flood.drain();
}

TEST(Flood, PastTheCapOnEnvelopesTheSenderIsRefusedAndOneLineSaysWhy) {
    const Setting setting("FI_IBX_UNEXPECTED_MESSAGES", "200");
    const LogCapture log;
    Flood flood(8, scaled(2000, 10000, 1'000'000), {.tx_size = 64});
    flood.pair.warm_up();
    flood.offer_until_pushback("refuse_sends");
    EXPECT_GE(flood.offered(), 200U);
    EXPECT_LT(flood.offered(), 2000U);
    EXPECT_TRUE(flood.is_refused());
    flood.drain();
    EXPECT_EQ(log.lines_with("FI_IBX_UNEXPECTED_MESSAGES").size(), 1U);
}

// https://github.com/ofiwg/libfabric/issues/7396
TEST(FieldThreads, CrossingConnectsLeaveOneConnectionAndLoseNothing) {
    const Node domains[2];
    for (size_t round = 0; round < scaled(10, 100, 1000); ++round) {
        Node nodes[] = {{domains[0].domain, {}}, {domains[1].domain, {}}};
        for (size_t side = 0; side < 2; ++side) nodes[side].insert(nodes[1 - side].name());
        const auto start = Clock::now() + 200us;
        in_threads(2, [&](size_t side) {
            Node& node = nodes[side];
            while (Clock::now() < start + (side == round % 2 ? round % 20 : 0) * 10us) {
            }
            for (uint64_t number = 0; number < 5; ++number) node.inject(0, {}, number);
            for (uint64_t number = 0; number < 5; ++number)
                require(node.finish(node.receive({}, 0, kAnyTag)).tag == number,
                        "each arrives once, in order");
        });
        for (Node& node : nodes) {
            ASSERT_EQ(node.pending() + node.statistic("unexpected_messages"), 0U);
            ASSERT_EQ(node.statistic("connections"), 1U);
        }
    }
}

// One process's share of endpoints that all make first contact with all the others at once.
class Storm {
public:
    explicit Storm(size_t count) {
        allow_all_descriptors();
        nodes_.emplace_back();
        while (nodes_.size() < count) nodes_.emplace_back(nodes_[0].domain, Options{}).pause();
    }

    [[nodiscard]] std::vector<Address> names() const {
        std::vector<Address> names;
        names.reserve(nodes_.size());
        for (const Node& node : nodes_) names.push_back(node.name());
        return names;
    }

    // `first` is the place of this share in `everyone`.
    void greet(const std::vector<Address>& everyone, size_t first) {
        for (size_t index = 0; index < nodes_.size(); ++index)
            for (const Address& name : everyone)
                nodes_[index].inject(nodes_[index].insert(name), {}, first + index);
    }

    // Leaves the work to the service thread, since a hundred ranks that poll would leave it no processor.
    void sleep_until_greeted_by(size_t peers) const {
        for (const Node& node : nodes_)
            while (node.statistic("unexpected_messages") < peers) usleep(100'000);
    }

    void hear(size_t peers) {
        for (Node& node : nodes_) {
            for (fi_addr_t from = 0; from < peers; ++from)
                require(node.finish(node.receive({}, 0, kAnyTag, from)).tag == from,
                        "each peer's word arrives");
            require(node.pending() + node.statistic("unexpected_messages") == 0, "nothing else arrives");
        }
    }

private:
    std::deque<Node> nodes_;
};

// Processes with a Storm each. They run prepare() first, and then wait for start().
class Ranks {
public:
    Ranks(
        size_t processes, size_t each, void (*prepare)() = [] {})
        : everyone_(processes * each) {
        for (size_t rank = 0; rank < processes; ++rank) {
            children.emplace_back([=](Pipe& pipe) {
                prepare();
                Storm storm(each);
                pipe.write(storm.names().data(), each * sizeof(Address));
                std::vector<Address> everyone(processes * each);
                pipe.sleep_until_readable();
                pipe.read(everyone.data(), everyone.size() * sizeof(Address));
                storm.greet(everyone, rank * each);
                pipe.notify();
                if (everyone.size() > 32 && each == 1) storm.sleep_until_greeted_by(everyone.size());
                storm.hear(everyone.size());
                pipe.notify();
                pipe.sleep_until_readable();
            });
        }
        for (size_t rank = 0; rank < processes; ++rank)
            children[rank].read(&everyone_[rank * each], each * sizeof(Address));
    }

    void start() {
        for (Child& child : children) child.write(everyone_.data(), everyone_.size() * sizeof(Address));
    }

    // The first `greeted` have been awaited once already.
    void finish(size_t greeted = 0) {
        for (size_t rank = greeted; rank < children.size(); ++rank) children[rank].await();
        for (Child& child : children) child.await();
        for (Child& child : children) child.notify();
        for (Child& child : children) child.join();
    }

    std::deque<Child> children;

private:
    std::vector<Address> everyone_;
};

void storm_across(size_t processes, size_t each) {
    Ranks ranks(processes, each);
    ranks.start();
    ranks.finish();
}

// https://github.com/ofiwg/libfabric/issues/12673
TEST(FieldBetweenProcesses, EveryEndpointMeetsEveryOtherAtOnce) {
    storm_across(scaled(2, 4, 8), scaled(4, 8, 12));
}

TEST(StormOfProcesses, AllMeetAtOnce) { storm_across(scaled(3, 32, 32), 1); }

TEST(Storm, InOneProcessAllMeetAtOnce) {
    Storm storm(scaled(6, 24, 96));
    storm.greet(storm.names(), 0);
    storm.hear(storm.names().size());
}

// Root is exempt from the limit on descriptors in flight. That is one count for all of a user's processes, so
// the user is one that nothing else on the machine runs as.
void become_user_with_1024_files() {
    first_info(nullptr); // Loads the provider while its folder can be read.
    const rlimit usual{1024, 1024};
    check_system(setrlimit(RLIMIT_NOFILE, &usual));
    const std::string served = variable("IBX_TEST_USER");
    if (getuid() == 0) check_system(setuid(served.empty() ? 63000 + getppid() % 2000 : std::stoi(served)));
}

// Another job of that user, which passes descriptors to itself until it is told to end.
void pass_descriptors(Pipe& parent) {
    become_user_with_1024_files();
    int ends[2];
    check_system(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
    const msghdr message{.msg_control = control, .msg_controllen = sizeof control};
    *CMSG_FIRSTHDR(&message) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    const int passed = STDERR_FILENO;
    std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &passed, sizeof passed);
    do {
        check_system(sendmsg(ends[0], &message, 0));
        check_system(recv(ends[1], nullptr, 0, 0));
        usleep(1000);
    } while (!parent.readable());
}

struct UsualFileLimitOfProcessesNatively : testing::Test {
    void TearDown() override {
        bystander.notify();
        bystander.join();
    }

    Child bystander{[](Pipe& parent) { pass_descriptors(parent); }};
};

// Through the proxy it takes half a minute, as one daemon has both ends of every connection.
TEST_F(UsualFileLimitOfProcessesNatively, LetsManyRanksMeetAtOnce) {
    Ranks ranks(on_shm() || long_run() ? 128 : 16, 1, become_user_with_1024_files);
    ranks.start();
    ranks.finish();
}

TEST_F(UsualFileLimitOfProcessesNatively, LetsHalfTheRanksDialTheOtherHalfWhileItIsStopped) {
    constexpr size_t kHalf = 28;
    Ranks ranks(2 * kHalf, 1, become_user_with_1024_files);
    for (size_t rank = kHalf; rank < 2 * kHalf; ++rank) ranks.children[rank].stop();
    ranks.start();
    for (size_t rank = 0; rank < kHalf; ++rank) ranks.children[rank].await();

    Ranks other_job(4, 1, become_user_with_1024_files);
    other_job.start();
    other_job.finish();

    for (size_t rank = kHalf; rank < 2 * kHalf; ++rank) ranks.children[rank].resume();
    ranks.finish(kHalf);
}

// https://github.com/open-mpi/ompi/issues/12489
TEST_F(UsualFileLimitOfProcessesNatively, LetsARankHearFrom767Peers) {
    constexpr size_t kPeers = 767, kProcesses = 4;
    Child hub([](Pipe& parent) {
        become_user_with_1024_files();
        Node node;
        parent.send(node.name());
        const size_t before = footprint().fds;
        for (size_t peer = 0; peer < kPeers; ++peer) node.finish(node.receive({}, 1));
        wait_until("each peer holds one descriptor", [&] { return footprint().fds <= before + kPeers; });
        parent.notify();
        parent.await();
    });
    const auto name = hub.receive<Address>();
    std::deque<Child> callers;
    for (size_t first = 0; first < kProcesses; ++first) {
        callers.emplace_back([=](Pipe& parent) {
            become_user_with_1024_files();
            std::deque<Node> nodes(1);
            for (size_t peer = first; peer < kPeers; peer += kProcesses) {
                Node& node = nodes.emplace_back(nodes[0].domain, Options{});
                node.pause();
                node.inject(node.insert(name), {}, 1);
            }
            parent.sleep_until_readable();
        });
    }
    hub.await();
    hub.notify();
    hub.join();
}

TEST(EndpointsOnShm, HoldOneDescriptorEach) {
    std::deque<Node> nodes(1);
    const size_t before = footprint().fds;
    while (nodes.size() <= 50) nodes.emplace_back(nodes[0].domain, Options{});
    EXPECT_LE(footprint().fds, before + 50);
}

TEST(SelfSends, OfManyEndpointsAtOnceAllArriveInOrder) {
    std::deque<Node> nodes(1);
    while (nodes.size() < scaled(4, 40, 400)) nodes.emplace_back(nodes[0].domain, Options{}).pause();
    for (Node& node : nodes) node.insert(node.name());
    for (uint64_t number = 0; number < 100; ++number)
        for (Node& node : nodes) node.inject(0, pattern(kSmall, number), number);
    Bytes buffer(kSmall);
    for (Node& node : nodes) {
        for (uint64_t number = 0; number < 100; ++number) {
            ASSERT_EQ(node.finish(node.receive(buffer, 0, kAnyTag)).tag, number);
            check_pattern(buffer, number);
        }
    }
}

// Lets the process open `count` more descriptors.
void limit_new_files(int count) {
    const Fd lowest_free(check_system(dup(STDOUT_FILENO)));
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = lowest_free.get() + count;
    check_system(setrlimit(RLIMIT_NOFILE, &files));
}

TEST(StormOnShmOfProcesses, RunningOutOfDescriptorsGivesAnErrorAndALineThatNamesTheLimit) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "300ms");
    for (const bool starved_one_dials : {true, false}) {
        for (const int spare : {0, 1}) {
            SCOPED_TRACE(testing::Message() << "dials " << starved_one_dials << ", spare " << spare);
            const LogCapture log;
            Node node;
            Partner starved(node, {}, [=](Node& node, fi_addr_t parent, Pipe& pipe) {
                limit_new_files(spare);
                pipe.notify();
                if (starved_one_dials)
                    pipe.send(node.outcome(node.send(parent, {}, 1, FI_DELIVERY_COMPLETE)).err);
                pipe.await();
                _exit(0); // A sanitizer's checks need descriptors too.
            });
            starved.await();
            const int error = starved_one_dials
                                  ? starved.receive<int>()
                                  : node.outcome(node.send(starved.address, {}, 1, FI_DELIVERY_COMPLETE)).err;
            starved.notify();
            starved.join();
            EXPECT_TRUE(error != 0 || spare > 0);
            EXPECT_EQ(log.lines_with("ulimit -n").empty(), error == 0);
            EXPECT_LT(log.lines_with("").size(), 5U);
        }
    }
}

} // namespace
} // namespace ibx::test
