// A kernel that blocks while it destroys ids, and forks beside it.
#include <sys/wait.h>

#include <deque>
#include <thread>

#include "link/verbs/cm.h"
#include "link/verbs/cm/reaper.h"
#include "simulated.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

using namespace std::chrono_literals;

void await(const std::function<bool()>& done) {
    for (const TimePoint deadline = now() + 1min; !done(); std::this_thread::sleep_for(1ms)) {
        if (now() > deadline) throw std::runtime_error("the reaper made no progress");
    }
}

// A call that blocks where it must not fails the test, once the watchdog has released it.
class Teardown : public Simulated {
protected:
    void TearDown() override {
        watchdog_.request_stop();
        watchdog_.join();
        sim::hold_teardowns(0);
        await([] { return sim::live_objects() == sim::LiveObjects{}; });
        Simulated::TearDown();
    }

private:
    std::jthread watchdog_{[](const std::stop_token& stop) {
        const TimePoint deadline = now() + 30s;
        while (!stop.stop_requested() && now() < deadline) std::this_thread::sleep_for(1ms);
        EXPECT_TRUE(stop.stop_requested()) << "a call of the link waited for the kernel";
        sim::hold_teardowns(0);
    }};
};

TEST_F(Teardown, NoCallOfTheLinkWaitsForTheKernel) {
    sim::hold_teardowns(SIZE_MAX);
    {
        Pair pair;
        End rejected, dropped, unanswered, left, right;
        pair.dial(rejected);
        pair.await_request()->reject(bytes_of("no"));
        pair.dial(dropped);
        pair.await_request().reset();
        pair.left.connection.reset();
        pair.run_until([&] { return rejected.down && dropped.down && pair.right.down; });
        pair.connect(left, right);
        pair.send(left, pattern(8, 1));
        pair.run_until([&] { return right.frames.size() == 1; });
        pair.dial(unanswered);
        pair.run_until([&] { return is_readable(pair.listener->fd()); });
    }
    // Except on iWARP, a listener has a second id for datagrams.
    const size_t waiting = sim::personality_from_environment() == sim::Personality::iwarp ? 10 : 11;
    await([&] { return sim::held_teardowns() == waiting; });
    EXPECT_EQ(sim::live_objects().regions, 0U);
}

TEST_F(Teardown, AnIdThatIsStuckHoldsUpNoOther) {
    Pair pair;
    sim::hold_teardowns(1);
    pair.left.connection.reset();
    await([] { return sim::held_teardowns() == 1; });
    const size_t ids = sim::live_objects().ids;
    for (int turn = 0; turn < 30; ++turn) {
        End left, right;
        pair.connect(left, right);
    }
    await([&] { return sim::live_objects().ids == ids; });
    EXPECT_EQ(sim::held_teardowns(), 1U);
}

TEST_F(Teardown, AListenersPortCanBeTakenAgainAtOnce) {
    Network network;
    sim::hold_teardowns(0);
    const Address address = network.listener->address();
    for (int turn = 0; turn < 50; ++turn) {
        network.listener.reset();
        network.listener = verbs_driver().listen(address, network.b.settings);
    }
}

// librdmacm fills the port in when it hands out the id's ADDR_RESOLVED, which may be after ibx has let go.
TEST_F(Teardown, AnIdThatGetsItsPortLateIsNotTakenForItsHolder) {
    constexpr size_t kThreads = 128; // all that the reaper has, so the next id waits
    constexpr uint16_t kPort = 4711;
    const auto channel = verbs::open_rdma_cm_channel();
    const Settings settings = Settings::defaults();
    const Address anywhere = Address::any(AF_INET);
    sim::hold_teardowns(kThreads);
    for (size_t count = 0; count < kThreads; ++count) verbs_driver().listen(anywhere, settings).reset();
    await([] { return sim::held_teardowns() == kThreads; });
    verbs::CmId late = channel->create_id();
    sockaddr_in& source = static_cast<rdma_cm_id*>(const_cast<void*>(late->handle()))->route.addr.src_sin;
    late.reset();
    source = {.sin_family = AF_INET, .sin_port = htons(kPort)};
    sim::hold_teardowns(0);
    await([] { return sim::live_objects().ids == 0; });

    const TimePoint start = now();
    for (const uint16_t port : {uint16_t{0}, kPort}) verbs::await_reaping_of(port, 20s);
    EXPECT_LT(now() - start, 20s);
}

// What a forked child is told when it looks for ports, or "" if it finds some.
std::string complaint_of_child(const std::function<void()>& first = {}) {
    int ends[2];
    checked(pipe(ends), "making a pipe");
    if (fork() == 0) {
        try {
            if (first) first();
            first_port();
        } catch (const Failure& failure) {
            dprintf(ends[1], "%s", failure.what());
        }
        _exit(0);
    }
    close(ends[1]);
    const UniqueFd reader(ends[0]);
    wait(nullptr);
    std::string text(1000, '\0');
    text.resize(read(reader.get(), text.data(), text.size()));
    return text;
}

TEST_F(Teardown, AChildThatMayHaveInheritedALockIsToldSo) {
    Pair pair;
    sim::hold_teardowns(1);
    pair.left.connection.reset();
    await([] { return sim::held_teardowns() == 1; });
    EXPECT_NE(complaint_of_child().find("call exec"), std::string::npos);
}

using Forks = Simulated;

TEST_F(Forks, AChildFindsItsParentsAdapterOrIsToldWhyNot) {
    first_port();
    EXPECT_EQ(complaint_of_child(), "");
    const std::string complaint = complaint_of_child([] { sim::reset({.ports = {{.forbidden = true}}}); });
    EXPECT_NE(complaint.find("opening the adapter sim0: Permission denied"), std::string::npos) << complaint;
}

} // namespace
} // namespace ibx::verbs_test
