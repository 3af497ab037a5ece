// Neither a caller, nor the daemon, nor time spent stopped makes another wait or fail.

#include <unistd.h>

#include "../shm/hung_up.h"
#include "../shm/lingering.h"
#include "daemon_process.h"
#include "harness/harness.h"
#include "link/proxy/daemon_socket.h"

namespace ibx::test {
namespace {

using proxy::Order;

constexpr Order kPortsOrder{.kind = Order::Kind::ports};

struct Stall : testing::Test {
    const LogCapture log;
    const DaemonProcess daemon{{"--allow-user", "12345"}};
    Lingering lingering;
};

// The daemon is stopped meanwhile, so that its copy is the last.
TEST_F(Stall, LingeringSocketsFromAnyUserHoldUpNoClient) {
    Pair bystanders;
    bystanders.warm_up();
    const size_t fds = daemon.fds(), threads = daemon.threads();
    for (const uid_t user : {geteuid(), uid_t{12345}, uid_t{65534}}) {
        if (user != geteuid() && geteuid() != 0) GTEST_SKIP() << "changing user needs root";
        for (int round = 0; round < 5; ++round) {
            daemon.stop();
            const uid_t own = geteuid();
            check_system(seteuid(user));
            const auto callers = lingering.pass_every_way(daemon.socket(), proxy::bytes_of(kPortsOrder));
            check_system(seteuid(own));
            daemon.resume();
            for (const shm::Socket& caller : callers)
                wait_until("it hangs up", [&] { return hung_up(caller); });
            bystanders.warm_up();
        }
    }
    wait_until("nothing is left waiting", [&] { return daemon.fds() <= fds && daemon.threads() <= threads; });
}

TEST_F(Stall, LingeringSocketsAfterAGrantedOrderHoldUpNoClient) {
    const Settings settings = Settings::from_environment();
    const auto address = shm::encode(proxy_driver().ports(settings).front().addresses.front());
    for (const Order::Kind kind : {Order::Kind::listen, Order::Kind::connect}) {
        const proxy::Grant grant = proxy::ask(
            {.kind = kind, .local = address, .remote = address, .greeting = proxy::Greeting("hello")},
            settings);
        daemon.stop();
        lingering.pass(grant.socket.fd(), proxy::bytes_of(kPortsOrder));
        daemon.resume();
        wait_until("it hangs up", [&] { return hung_up(grant.socket); });
        Pair().warm_up();
    }
}

// A listener and a link, with a request between them.
struct Called {
    Called() {
        wait_until("the request comes", [&] {
            link->service(now());
            link->poll();
            return bool(request = listener->next());
        });
    }

    const Settings settings = Settings::from_environment();
    const proxy::Greeting greeting{"hello"};
    const Port port = proxy_driver().ports(settings).front();
    std::unique_ptr<ibx::Listener> listener = proxy_driver().listen(port.addresses.front(), settings);
    const std::unique_ptr<Link> link = proxy_driver().open(port, settings).open_link();
    const ConnectionHandle near =
        link->connect(port.addresses.front(), listener->address(), greeting.bytes());
    std::unique_ptr<Request> request;
};

TEST_F(Stall, WhatTheServiceThreadCallsReturnsWhileTheDaemonIsStopped) {
    Called called;
    daemon.stop();
    const ConnectionHandle far = called.link->accept(std::move(called.request), called.greeting.bytes());
    const ConnectionHandle other = called.link->connect(called.port.addresses.front(),
                                                        called.listener->address(), called.greeting.bytes());
    called.link->service(now());
    EXPECT_EQ(called.listener->next(), nullptr);
    called.listener.reset();
    daemon.resume();
    await_event(*called.link, LinkEvent::Kind::up);
}

TEST_F(Stall, ARequestOutlivesItsListenerWhosePortIsFreeAtOnce) {
    Called called;
    const ibx::Address address = called.listener->address();
    called.listener.reset();
    called.listener = proxy_driver().listen(address, called.settings);
    const ConnectionHandle far = called.link->accept(std::move(called.request), called.greeting.bytes());
    await_event(*called.link, LinkEvent::Kind::up);
}

// That is how the protocol asks whether a silent peer's host is alive.
TEST_F(Stall, AConnectToPortZeroIsRefused) {
    const Settings settings = Settings::from_environment();
    const Port port = proxy_driver().ports(settings).front();
    const auto link = proxy_driver().open(port, settings).open_link();
    const ConnectionHandle probe =
        link->connect(port.addresses.front(), port.addresses.front(), proxy::Greeting("hello").bytes());
    await_event(*link, LinkEvent::Kind::down);
    EXPECT_EQ(probe->fault.code, FI_ECONNREFUSED);
    EXPECT_EQ(log.lines_with("refused").size(), 0U);
}

TEST(Stopped, TimeCountsAgainstNoDeadlineOfTheClientOrTheDaemon) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "2s");
    const DaemonProcess daemon;
    const Settings settings = Settings::from_environment();
    const shm::Socket late = shm::Socket::dial(daemon.socket());
    proxy::ask(kPortsOrder, settings); // the daemon has then accepted both
    daemon.stop();
    Child client([](Pipe& parent) {
        parent.notify();
        proxy_driver().ports(Settings::from_environment());
    });
    client.await();
    usleep(100'000);
    client.stop();
    usleep(2'100'000);
    client.resume();
    usleep(50'000);
    daemon.resume();
    client.join();

    proxy::Reply reply;
    late.send(proxy::bytes_of(kPortsOrder));
    proxy::await_packet(late, proxy::writable_bytes_of(reply), settings);
    EXPECT_EQ(reply.error, 0);
}

// What a daemon says to a client that was stopped between dialling and ordering.
TEST(Stopped, AClientWhoseOrderCameTooLatePlacesItAgain) {
    Settings settings = Settings::defaults();
    settings.proxy_socket = '\0' + concat("ibx-test/", getpid());
    shm::Socket door = shm::Socket::bind(settings.proxy_socket);
    door.listen();
    const auto answer = [&](uint16_t error, const std::function<void()>& meanwhile) {
        shm::Socket caller;
        wait_until("the client dials", [&] {
            meanwhile();
            return bool(caller = door.accept());
        });
        caller.send(proxy::bytes_of(proxy::Reply{.error = error}));
    };
    in_threads(2, [&](size_t thread) {
        if (thread == 0) return void(proxy_driver().ports(settings));
        answer(FI_ETIMEDOUT, [] {});
        answer(0, [] {});
    });

    const auto link = proxy_driver().open({}, settings).open_link();
    const ConnectionHandle connection = link->connect({}, {}, proxy::Greeting("hello").bytes());
    answer(FI_ETIMEDOUT, [] {});
    answer(FI_ENOSPC, [&] { link->service(now()); });
    await_event(*link, LinkEvent::Kind::down);
    EXPECT_EQ(connection->fault.code, FI_ENOSPC);
}

} // namespace
} // namespace ibx::test
