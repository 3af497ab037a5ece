// A healthy job that is late, stopped, held up or short of memory must not fail.

#include <rdma/fi_cm.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <semaphore>
#include <thread>

#include "common.h"

namespace ibx::test {
namespace {

// Long enough for a connection on a busy machine.
Clock::duration short_timeout() { return on_shm() || on_simulator() ? 400ms : 2s; }
std::string as_setting(Clock::duration span) { return std::to_string(span / 1ms) + "ms"; }

TEST(Patience, ADirectedReceiveWaitsForALateServerAndOneLineSaysForWhom) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", as_setting(short_timeout()).c_str());
    const Setting sweeps("FI_IBX_PEER_TIMEOUT", as_setting(short_timeout()).c_str());
    const Address name = vacated_address();
    const LogCapture log;
    Node node;
    const Operation received = node.receive({}, 1, 0, node.insert(name));
    const auto lines = [&] { return log.lines_with(std::to_string(name.port())).size(); };
    wait_until("the wait is logged", [&] { return lines() > 0; });
    progress_for(short_timeout() * 3 / 2);
    EXPECT_EQ(lines(), 1U) << log.text();
    ASSERT_FALSE(node.has_finished(received));

    const Setting usual("FI_IBX_CONNECT_TIMEOUT", nullptr), usual_too("FI_IBX_PEER_TIMEOUT", nullptr);
    Node server({.source = name});
    server.inject(server.insert(node.name()), {}, 1);
    node.finish(received);
}

TEST(PatienceBetweenProcesses, APeerThatIsStoppedBeforeFirstContactIsWaitedFor) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", as_setting(short_timeout()).c_str());
    Node node;
    Partner partner(node, {}, echo);
    partner.stop();
    const Operation sent = node.send(partner.address, {}, 1, FI_DELIVERY_COMPLETE);
    progress_for(short_timeout() * 5 / 2);
    partner.resume();
    node.finish(sent);
}

TEST(PatienceBetweenProcesses, SoIsAServerWithAPassiveEndpoint) {
    Child server([](Pipe& pipe) {
        Listener listener;
        pipe.send(listener.name());
        const auto accepted = listener.accept();
        echo(*accepted, 0, pipe);
    });
    const auto name = server.receive<Address>();
    server.stop();
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", as_setting(short_timeout()).c_str());
    Node client({.type = FI_EP_MSG});
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    progress_for(short_timeout() * 5 / 2);
    server.resume();
    expect_event(client.eq.get(), FI_CONNECTED);
    round_trip(client, 0, kSmall);
}

TEST(PatienceBetweenProcesses, AndAServerThatIsStoppedWhileItConsidersTheRequest) {
    Child server([](Pipe& pipe) {
        Listener listener;
        pipe.send(listener.name());
        pipe.await();
        const auto accepted = listener.accept();
        echo(*accepted, 0, pipe);
    });
    const auto name = server.receive<Address>();
    const Clock::duration limit = 3 * short_timeout();
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", as_setting(limit).c_str());
    Node client({.type = FI_EP_MSG});
    check(fi_connect(client.ep(), &name.storage, nullptr, 0));
    progress_for(limit * 2 / 5); // it has answered a ping by now
    server.stop();
    progress_for(limit * 4 / 5);
    server.notify();
    server.resume();
    expect_event(client.eq.get(), FI_CONNECTED);
    round_trip(client, 0, kSmall);
}

TEST(PatienceBetweenProcesses, AndAClientThatIsStoppedBeforeItsAccept) {
    const Options msg{.type = FI_EP_MSG};
    Listener listener;
    Child client([msg, name = listener.name()](Pipe& pipe) {
        Node node(msg);
        connect(node, name);
        echo(node, 0, pipe);
    });
    const Event request = expect_event(listener.eq.get(), FI_CONNREQ);
    client.stop();
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", as_setting(short_timeout()).c_str());
    Node server(std::make_shared<Domain>(Info(fi_dupinfo(request.info.get()))), msg, request.info.get());
    check(fi_accept(server.ep(), nullptr, 0));
    progress_for(short_timeout() * 3 / 2);
    client.resume();
    expect_event(server.eq.get(), FI_CONNECTED);
    round_trip(server, 0, kSmall);
}

// The kernel may hold up the destruction of a connection's id for over a minute.
TEST(Patience, EndpointsThatConnectSendAndCloseInTurnNeverStall) {
    Node server;
    for (size_t count = 0; count < 30; ++count) {
        Node client;
        exchange(client, client.insert(server.name()), server, kSmall);
    }
    EXPECT_EQ(server.statistic("connections"), 30U);
}

TEST(PatienceBetweenProcesses, TimeSpentStoppedCountsAgainstNoDeadline) {
    const std::string limit = as_setting(3 * short_timeout());
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", limit.c_str()),
        closing("FI_IBX_CLOSE_TIMEOUT", limit.c_str());
    const Address name = vacated_address();
    Child sender([name](Pipe& pipe) {
        Node node;
        node.inject(node.insert(name), {}, 1);
        pipe.notify();
    });
    sender.await();
    progress_for(20ms); // it is in fi_close by now, and both clocks run
    sender.stop();
    progress_for(3 * short_timeout() + 100ms);
    sender.resume();
    progress_for(50ms);
    Node late({.source = name});
    late.finish(late.receive({}, 1));
    sender.join();
}

// The thread faults on its payload inside a send, with its domain's lock held, and its handler waits.
class HeldUpSender {
public:
    HeldUpSender(Node& node, fi_addr_t to) {
        check_system(mprotect(page_.data(), page_.size(), PROT_NONE));
        struct sigaction action {};
        action.sa_handler = [](int) {
            held.release();
            released.acquire();
        };
        check_system(sigaction(SIGSEGV, &action, &before_));
        thread_ = std::thread([&node, to, this] { fi_tinject(node.ep(), page_.data(), 8, to, 1); });
        held.acquire();
    }
    ~HeldUpSender() {
        mprotect(page_.data(), page_.size(), PROT_READ);
        released.release();
        thread_.join();
        sigaction(SIGSEGV, &before_, nullptr);
    }

private:
    static inline std::binary_semaphore held{0}, released{0};
    Mapping page_{4 * kKiB};
    struct sigaction before_ {};
    std::thread thread_;
};

TEST(Patience, OneDomainThatIsHeldUpStallsNoOther) {
    for (const fi_threading threading : {FI_THREAD_DOMAIN, FI_THREAD_SAFE}) {
        Pair stuck({.threading = threading});
        stuck.warm_up();
        stuck.a.pause();
        {
            const HeldUpSender sender(stuck.a, stuck.to_b);
            progress_for(50ms); // the service thread wants that domain by now
            Pair others;
            others.warm_up();
        }
        stuck.a.resume();
        stuck.b.finish(stuck.b.receive(Mapping(4 * kKiB), 1));
    }
}

void limit_address_space_to_grow_by(size_t bytes) {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * getpagesize() + bytes, RLIM_INFINITY};
    check_system(setrlimit(RLIMIT_AS, &limit));
}

// Both are children, so that both are the same ordinary user.
void flood_a_receiver_with(size_t spare_bytes) {
    constexpr size_t kSize = 12 * kKiB; // eager on every link
    const uint64_t count = (spare_bytes + scaled(2, 16, 16) * kMiB) / kSize;
    Child receiver([=](Pipe& pipe) {
        become_ordinary_user();
        Node node;
        Bytes buffer(kSize);
        const Bytes expected = pattern(kSize, 1);
        pipe.send(node.name());
        node.finish(node.receive({}, 0));
        // From here on the harness's waits might find no memory.
        limit_address_space_to_grow_by(spare_bytes);
        pipe.notify();
        while (!pipe.readable()) fi_cq_read(node.cq.get(), nullptr, 0);
        bool all_arrived = true;
        for (uint64_t tag = 1; tag <= count && all_arrived; ++tag) {
            fi_cq_tagged_entry entry;
            long result = fi_trecv(node.ep(), buffer.data(), kSize, nullptr, FI_ADDR_UNSPEC, tag, 0, nullptr);
            for (const auto end = Clock::now() + kPatience;
                 (result == 0 || result == -FI_EAGAIN) && Clock::now() < end; sched_yield()) {
                result = fi_cq_read(node.cq.get(), &entry, 1);
            }
            all_arrived = result == 1 && buffer == expected;
        }
        const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
        check_system(setrlimit(RLIMIT_AS, &unlimited));
        require(all_arrived, "every message arrives intact");
        pipe.await();
        pipe.notify();
        pipe.await();
    });
    Child sender([=, name = receiver.receive<Address>()](Pipe& pipe) {
        become_ordinary_user();
        Node node;
        const fi_addr_t to = node.insert(name);
        const Bytes message = pattern(kSize, 1);
        node.finish(node.send(to, {}, 0, FI_DELIVERY_COMPLETE));
        pipe.await();
        uint64_t sent = 0, ended = 0;
        auto last_news = Clock::now();
        bool said = false;
        wait_until("all sends have ended", [&] {
            const iovec whole{const_cast<uint8_t*>(message.data()), kSize};
            const fi_msg_tagged next{&whole, nullptr, 1, to, sent + 1, 0, nullptr, 0};
            if (sent < count && fi_tsendmsg(node.ep(), &next, FI_TRANSMIT_COMPLETE) == 0) ++sent;
            for (; const auto entry = read_entry(node.cq.get()); ++ended, last_news = Clock::now())
                check(-entry->err);
            if ((ended == count || Clock::now() > last_news + 300ms) && !std::exchange(said, true))
                pipe.notify();
            return ended == count;
        });
        pipe.await();
    });
    receiver.await();
    sender.notify();
    sender.await();
    receiver.notify();
    receiver.await();
    for (Child* child : {&sender, &receiver}) {
        child->notify();
        child->join();
    }
}

TEST(PatienceBetweenProcesses, AReceiverUnderUlimitPushesBackAndLosesNothing) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a sanitizer's allocator ends the process at a limit on its address space";
#endif
    flood_a_receiver_with(12 * kMiB);
    if (thorough()) flood_a_receiver_with(256 * kKiB);
}

TEST(PatienceNatively, MemoryComesBackAfterABurstOfReceives) {
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "AddressSanitizer holds freed memory back";
#endif
    const Setting sweeps("FI_IBX_PEER_TIMEOUT", on_shm() ? "200ms" : "1s");
    constexpr uint64_t kCount = 100'000;
    Node node;
    const fi_addr_t self = node.insert(node.name());
    exchange(node, self, node, kSmall);
    const size_t before = footprint().resident_bytes;
    for (uint64_t tag = 0; tag < kCount; ++tag)
        check(fi_trecv(node.ep(), nullptr, 0, nullptr, self, tag, 0, nullptr));
    const size_t taken = footprint().resident_bytes - before;
    // Any thread may be the one that grows the tables, and each has an arena of its own.
    std::jthread([&] {
        for (uint64_t tag = kCount; tag-- > 0;) node.inject(self, {}, tag);
    }).join();
    fi_cq_tagged_entry entries[64];
    for (uint64_t ended = 0; ended < kCount;)
        ended += check(retry([&] { return fi_cq_read(node.cq.get(), entries, 64); }));
    wait_until("most of the memory is given back",
               [&] { return footprint().resident_bytes < before + taken / 4 + 4 * kMiB; });
    exchange(node, self, node, kLarge);
}

} // namespace
} // namespace ibx::test
