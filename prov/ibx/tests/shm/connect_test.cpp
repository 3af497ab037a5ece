#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "harness/child.h"
#include "harness/environment.h"
#include "hung_up.h"
#include "link/shm/names.h"
#include "link/shm/socket.h"
#include "rig.h"
#include "support/failure.h"

namespace ibx::test {
namespace {

constexpr uid_t kNobody = 65534;

std::unique_ptr<Listener> listen_on(const Address& address) {
    return shm_driver().listen(address, Settings::defaults());
}

bool reaches(Host& host, const Address& remote, Listener& listener) {
    const Address dialled = remote.with_port(listener.address().port());
    const ConnectionHandle connection = host.link->connect(host.address(), dialled, bytes_of("hello"));
    if (!connection) return false;
    const std::unique_ptr<Request> request = listener.next();
    return request && request->local_address() == dialled;
}

Address another_host() {
    Address::Ip ip = host_address().ip();
    ip[3] ^= 1;
    return {AF_INET, ip, 0};
}

TEST(Connect, CarriesGreetingsAndAddresses) {
    Host client, server;
    End& near = client.dial(server.address());
    EXPECT_TRUE(readable(server.listener->fd()));
    std::unique_ptr<Request> request = server.next_request();
    EXPECT_FALSE(readable(server.listener->fd()));
    EXPECT_EQ(text_of(request->greeting()), "hello");
    EXPECT_TRUE(request->remote_address() == near.connection->local_address());

    server.listener.reset();
    const std::string longest(kMaxGreeting, 'x');
    End& far = server.adopt(server.link->accept(std::move(request), bytes_of(longest)));
    await_up(client, server, {near, far});
    ASSERT_TRUE(far.try_send(8, 1));
    far.connection.reset();

    client.run_until("down", [&] { return near.down; });
    EXPECT_EQ(text_of(near.connection->greeting()), longest);
    EXPECT_EQ(near.frames.size(), 1U);
    EXPECT_EQ(near.connection->fault.code, FI_ECONNRESET);
}

TEST(Connect, APortThatTheCallerChoseIsItsOwnUntilItCloses) {
    Host client, server;
    End& first = client.dial(server.address());
    EXPECT_THROW(client.link->connect(first.connection->local_address(), server.address(), bytes_of("hello")),
                 Failure);
    const Address chosen = first.connection->local_address();
    first.connection.reset();
    EXPECT_NE(client.link->connect(chosen, server.address(), bytes_of("hello")), nullptr);
}

TEST(Connect, IsRefusedByRejectionOrByDroppingTheRequest) {
    Host client, server;
    End& rejected = client.dial(server.address());
    server.next_request()->reject(bytes_of("no"));
    End& dropped = client.dial(server.address());
    server.next_request();
    End& unheard = client.dial(server.address());
    server.listener.reset();

    for (End* end : {&rejected, &dropped, &unheard}) {
        client.run_until("down", [&] { return end->down; });
        EXPECT_FALSE(end->up);
        EXPECT_EQ(end->connection->fault.code, FI_ECONNREFUSED);
        EXPECT_EQ(text_of(end->connection->greeting()), end == &rejected ? "no" : "");
    }
}

TEST(Connect, AcceptingAPeerThatGaveUpEndsInDown) {
    Host client, server;
    client.dial(server.address()).connection.reset();
    End& far = server.adopt(server.link->accept(server.next_request(), bytes_of("welcome")));
    server.run_until("down", [&] { return far.down; });
    EXPECT_FALSE(far.up);
}

// FI_ECONNREFUSED with a greeting would read as a rejection.
TEST(Connect, APeerThatAcceptsAndThenClosesHasNotRefused) {
    Host client, server;
    End& near = client.dial(server.address());
    server.accept().connection.reset();
    client.run_until("down", [&] { return near.down; });
    EXPECT_EQ(near.connection->fault.code, FI_ECONNRESET);
}

TEST(Connect, FullBacklogIsEagain) {
    Host client;
    const Address address = listen_on(host_address())->address();
    const shm::Socket narrow = shm::Socket::bind(shm::socket_name(address));
    check_system(listen(narrow.fd(), 0));
    client.dial(address);
    End& second = client.dial(address);
    client.run_until("down", [&] { return second.down; });
    EXPECT_EQ(second.connection->fault.code, FI_EAGAIN);
}

TEST(Connect, OutOfDescriptorsRefusesWithOneLine) {
    Host client, server;
    const Address address = server.address();
    std::array ends{&client.dial(address), &client.dial(address)};
    const LogCapture log;
    rlimit before{};
    getrlimit(RLIMIT_NOFILE, &before);
    const rlimit none_left{static_cast<rlim_t>(Fd(dup(0)).get()), before.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none_left);
    const bool served = server.listener->next() != nullptr;
    setrlimit(RLIMIT_NOFILE, &before);

    EXPECT_FALSE(served);
    EXPECT_FALSE(readable(server.listener->fd()));
    EXPECT_EQ(log.lines_with("ulimit -n").size(), 1U);
    client.run_until("refusals", [&] { return ends[0]->down && ends[1]->down; });
    join(client, server);
}

TEST(Connect, CyclesLeaveNothingBehind) {
    Host client, server;
    const Footprint before = footprint();
    for (int cycle = 0; cycle < 100; ++cycle) {
        auto [near, far] = join(client, server);
        near.connection.reset();
        far.connection.reset();
    }
    client.poll();
    server.poll();
    EXPECT_EQ(footprint().fds, before.fds);
    EXPECT_EQ(footprint().shared_mappings, before.shared_mappings);
}

TEST(Names, LiveDuplicateIsRefusedAndADeadOneIsNot) {
    Child holder([](Pipe& parent) {
        const Host host;
        parent.send(host.address());
        parent.await();
    });
    const auto address = holder.receive<Address>();
    try {
        listen_on(address);
        ADD_FAILURE() << "listened twice";
    } catch (const Failure& failure) {
        EXPECT_EQ(failure.code(), FI_EADDRINUSE);
    }
    holder.kill();
    EXPECT_TRUE(listen_on(address)->address() == address);
}

TEST(Names, WildcardListenerServesThisHostOnly) {
    Host client;
    const auto listener = listen_on(Address::any(AF_INET));
    for (const Address& here : {host_address(), shm::loopback(AF_INET), Address::any(AF_INET)}) {
        EXPECT_TRUE(reaches(client, here, *listener)) << here.text();
    }
    EXPECT_FALSE(reaches(client, another_host(), *listener));
    EXPECT_FALSE(reaches(client, {AF_INET, {203, 0, 113, 9}, 0}, *listener));
}

TEST(Names, LoopbackReachesTheHostAddress) {
    Host client, server;
    for (const Address& here : {shm::loopback(AF_INET), shm::loopback(AF_INET6), Address::any(AF_INET)}) {
        EXPECT_TRUE(reaches(client, here, *server.listener)) << here.text();
    }
    EXPECT_FALSE(reaches(client, another_host(), *server.listener));
}

TEST(Names, NetworkNamespacesAreApart) {
    const Host server;
    Child isolated([address = server.address()](Pipe& parent) {
        const bool apart = unshare(CLONE_NEWNET) == 0;
        parent.send(apart);
        if (!apart) return;
        const Host client;
        EXPECT_FALSE(client.address().same_host(address));
        EXPECT_EQ(client.link->connect(client.address(), address, bytes_of("hello")), nullptr);
    });
    if (!isolated.receive<bool>()) GTEST_SKIP() << "making a network namespace needs root";
    isolated.join();
}

TEST(Users, AnotherUserGetsNothingAtEitherEnd) {
    if (geteuid() != 0) GTEST_SKIP() << "becoming another user needs root";
    Host host;
    const Address vacant = listen_on(host_address())->address();
    const LogCapture log;
    Child stranger([taken = host.address(), vacant](Pipe& parent) {
        const std::string taken_name = shm::socket_name(taken), vacant_name = shm::socket_name(vacant);
        check_system(seteuid(kNobody));
        shm::Socket caller = shm::Socket::dial(taken_name), squatter = shm::Socket::bind(vacant_name);
        squatter.listen();
        check_system(seteuid(0));
        parent.notify();
        parent.await();

        std::byte buffer[256];
        EXPECT_TRUE(hung_up(caller));
        EXPECT_EQ(squatter.accept().receive(buffer).value().size, 0U);
    });
    stranger.await();
    EXPECT_EQ(host.listener->next(), nullptr);
    EXPECT_EQ(host.link->connect(host.address(), vacant, bytes_of("hello")), nullptr);
    stranger.notify();
    stranger.join();
    EXPECT_FALSE(log.lines_with("user 65534").empty());
}

} // namespace
} // namespace ibx::test
