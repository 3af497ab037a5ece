// Clients that break the proxy protocol lose their own connection and nothing else.

#include <unistd.h>

#include "daemon_process.h"
#include "harness/harness.h"
#include "link/proxy/daemon_socket.h"
#include "link/shm/shm_link.h"

namespace {

using namespace ibx;
using proxy::Order;
using proxy::Record;

int next_error(const shm::Socket& socket, const Settings& settings) {
    proxy::Reply reply;
    proxy::await_packet(socket, proxy::writable_bytes_of(reply), settings);
    return reply.error;
}

class BadClient : public testing::Test {
protected:
    BadClient() { bystanders.warm_up(); }
    void TearDown() override { bystanders.warm_up(); }

    int error_for(Bytes packet) const {
        const shm::Socket socket = shm::Socket::dial(settings.proxy_socket);
        socket.send(packet, {});
        return next_error(socket, settings);
    }

    // Rings to a peer that the client's own listener accepts, once the daemon has said that they are up.
    ConnectionHandle connect(shm::ShmLink& rings) {
        const Port port = proxy_driver().ports(settings).front();
        const auto listener = proxy_driver().listen(port.addresses.front(), settings);
        const Address address = listener->address();
        proxy::Grant grant = proxy::ask({.kind = Order::Kind::connect,
                                         .port_number = 1,
                                         .device = proxy::DeviceName(port.device),
                                         .local = shm::encode(address.with_port(0)),
                                         .remote = shm::encode(address),
                                         .greeting = greeting},
                                        settings);
        ConnectionHandle connection = rings.connect_over(std::move(grant.socket), address, address, {});

        std::unique_ptr<Request> request;
        test::wait_until("the request comes", [&] { return bool(request = listener->next()); });
        far_link = proxy_driver().open(port, settings).open_link();
        far_end = far_link->accept(std::move(request), greeting.bytes());
        test::await_event(*far_link, LinkEvent::Kind::up);
        test::await_event(rings, LinkEvent::Kind::frame);
        return connection;
    }

    static void send(Connection& connection, const Record& record, size_t size) {
        std::byte* entry = connection.reserve(size);
        if (!entry) return;
        std::memcpy(entry, &record, std::min(size, sizeof record));
        connection.commit({});
    }

    const test::LogCapture log;
    const test::DaemonProcess daemon;
    const Settings settings = Settings::from_environment();
    const proxy::Greeting greeting{"hello"};
    test::Pair bystanders;
    std::unique_ptr<Link> far_link;
    ConnectionHandle far_end;
};

TEST_F(BadClient, MalformedOrdersAreRefused) {
    const auto changed = [](auto change) {
        Order order{.kind = Order::Kind::ports};
        change(order);
        return order;
    };
    for (const Order& order :
         {changed([](Order& o) { o.magic[0] = 'x'; }), changed([](Order& o) { ++o.version; }),
          changed([](Order& o) { o.kind = Order::Kind(9); }), changed([](Order& o) { o.device.size = 63; }),
          changed([](Order& o) { o.greeting.size = 0xffff; }),
          changed([](Order& o) { o.kind = Order::Kind::listen; })}) {
        EXPECT_EQ(error_for(proxy::bytes_of(order)), EPROTO);
    }
    const Order sound{.kind = Order::Kind::ports};
    EXPECT_EQ(error_for(proxy::bytes_of(sound).first(3)), EPROTO);
    EXPECT_EQ(error_for(proxy::bytes_of(sound).first(100)), EPROTO);
    EXPECT_EQ(error_for(proxy::bytes_of(sound)), 0);
}

TEST_F(BadClient, CannotAnswerARequestThatWasNotPassedToIt) {
    const Port port = proxy_driver().ports(settings).front();
    const auto listener = proxy_driver().listen(port.addresses.front(), settings);
    const auto link = proxy_driver().open(port, settings).open_link();
    const ConnectionHandle near =
        link->connect(port.addresses.front(), listener->address(), greeting.bytes());
    std::unique_ptr<Request> request;
    test::wait_until("the request comes", [&] {
        link->service(now());
        return bool(request = listener->next());
    });
    test::Child([call = static_cast<proxy::ProxyRequest&>(*request).call.id,
                 greeting = greeting](test::Pipe&) {
        const Settings own = Settings::from_environment();
        const Order accept{.kind = Order::Kind::accept, .call = call, .greeting = greeting};
        EXPECT_EQ(next_error(proxy::place_order(accept, own), own), FI_ECONNREFUSED);
        EXPECT_EQ(next_error(proxy::place_order({.kind = Order::Kind::reject, .call = call}, own), own),
                  EPROTO);
    }).join();
    far_end = link->accept(std::move(request), greeting.bytes());
    test::await_event(*link, LinkEvent::Kind::up);
    far_end.reset();
}

TEST_F(BadClient, CannotTakeAnothersPortOrAPrivilegedOne) {
    const Address taken = *Address::from(&static_cast<const sockaddr_storage&>(bystanders.a.name().storage));
    for (const auto& [address, error] : {std::pair{taken, FI_EADDRINUSE}, {taken.with_port(22), FI_EACCES}}) {
        EXPECT_EQ(
            error_for(proxy::bytes_of(Order{.kind = Order::Kind::listen, .local = shm::encode(address)})),
            error);
    }
    EXPECT_EQ(error_for(proxy::bytes_of(Order{.kind = Order::Kind::connect,
                                              .local = shm::encode(taken.with_port(22)),
                                              .remote = shm::encode(taken),
                                              .greeting = greeting})),
              FI_EACCES);
}

TEST_F(BadClient, AMalformedRequestClosesItsConnectionWithOneLine) {
    const std::pair<Record, size_t> requests[] = {
        {{.type = Record::Type::frame}, 4},
        {{.type = Record::Type::frame}, 8},
        {{.type = Record::Type::frame, .length = UINT32_MAX}, 16},
        {{.type = Record::Type::frame, .length = 20'000}, 20'008},
        {{.type = Record::Type::flush, .length = 8}, 16},
        {{.type = Record::Type::down, .length = 8}, 16},
    };
    size_t lines = 0;
    for (const auto& [record, size] : requests) {
        shm::ShmLink rings(settings, LinkKind::proxy);
        const ConnectionHandle connection = connect(rings);
        send(*connection, record, size);
        test::await_event(rings, LinkEvent::Kind::down);
        EXPECT_EQ(log.lines_with("proxy protocol violation").size(), ++lines);
        far_end.reset();
    }
}

TEST_F(BadClient, IgnoringTheWindowClosesItsConnection) {
    shm::ShmLink rings(settings, LinkKind::proxy);
    const ConnectionHandle connection = connect(rings);
    // The far end never reads, so requests pile up in the daemon.
    test::await_event(rings, LinkEvent::Kind::down,
                      [&] { send(*connection, {.type = Record::Type::frame, .length = 8}, 16); });
    EXPECT_EQ(log.lines_with("no room for it").size(), 1U);
}

TEST_F(BadClient, NamingAnAdapterThatIsNotThereIsToldSo) {
    const Address address = proxy_driver().ports(settings).front().addresses.front();
    const auto link = proxy_driver().open({.device = "absent"}, settings).open_link();
    const ConnectionHandle connection = link->connect(address, address, greeting.bytes());
    test::await_event(*link, LinkEvent::Kind::down);
    EXPECT_EQ(connection->fault.code, FI_ENODEV);
    EXPECT_EQ(connection->fault.reason,
              "the daemon finds no adapter \"absent\"; run ibx_info --check beside it");
}

TEST_F(BadClient, ItsUnansweredConnectsHoldUpNoOtherProcess) {
    constexpr size_t kConnectsInFlight = 64; // all that a verbs link allows
    const Port port = proxy_driver().ports(settings).front();
    const auto listener = proxy_driver().listen(port.addresses.front(), settings);
    const auto link = proxy_driver().open(port, settings).open_link();
    std::vector<ConnectionHandle> stuck(kConnectsInFlight);
    for (ConnectionHandle& each : stuck)
        each = link->connect(port.addresses.front(), listener->address(), greeting.bytes());
    std::vector<std::unique_ptr<Request>> unanswered;
    test::wait_until("all the requests have come", [&] {
        link->service(now());
        if (auto request = listener->next()) unanswered.push_back(std::move(request));
        return unanswered.size() == stuck.size();
    });

    test::Child([](test::Pipe&) { test::Pair().warm_up(); }).join();
}

TEST_F(BadClient, RefusalsDoNotFloodTheLog) {
    for (int i = 0; i < 100; ++i)
        EXPECT_EQ(error_for(proxy::bytes_of(Order{.kind = Order::Kind(9)})), EPROTO);
    EXPECT_EQ(log.lines_with("refused process").size(), 20U);
}

TEST_F(BadClient, MalformedRequestsDoNotFloodTheLog) {
    for (int i = 0; i < 25; ++i) {
        shm::ShmLink rings(settings, LinkKind::proxy);
        const ConnectionHandle connection = connect(rings);
        send(*connection, {.type = Record::Type::down}, sizeof(Record));
        test::await_event(rings, LinkEvent::Kind::down);
        far_end.reset();
    }
    EXPECT_EQ(log.lines_with("proxy protocol violation").size(), 20U);
}

TEST_F(BadClient, AFlushFromOneThatDoesNotReadLetsTheDaemonSleep) {
    shm::ShmLink rings(settings, LinkKind::proxy);
    const ConnectionHandle connection = connect(rings);
    for (int refusals = 0; refusals < 20; far_link->poll()) {
        refusals = far_end->reserve(8) ? 0 : refusals + 1;
        refusals == 0 ? far_end->commit({}) : void(usleep(10'000));
    }
    send(*connection, {.type = Record::Type::flush}, sizeof(Record));
    const size_t before = daemon.sleeps();
    usleep(500'000);
    EXPECT_LT(daemon.sleeps() - before, 50U);
}

TEST(SilentClient, LosesItsPlaceAfterTheConnectTimeout) {
    const test::Setting timeout("FI_IBX_CONNECT_TIMEOUT", "1s");
    const test::DaemonProcess daemon({"--max-clients", "1"});
    const test::Setting patience("FI_IBX_CONNECT_TIMEOUT", "20s");
    const Settings settings = Settings::from_environment();
    const Address address = proxy_driver().ports(settings).front().addresses.front();
    auto listener = proxy_driver().listen(address, settings);

    EXPECT_EQ(next_error(shm::Socket::dial(settings.proxy_socket), settings), FI_ETIMEDOUT);

    // A listener has nothing to say, and keeps its port.
    const shm::Socket rival = proxy::place_order(
        {.kind = Order::Kind::listen, .local = shm::encode(listener->address())}, settings);
    EXPECT_EQ(next_error(rival, settings), FI_EADDRINUSE);
    const size_t fds = daemon.fds();
    listener.reset();
    test::wait_until("the daemon lets go", [&] { return daemon.fds() < fds; });
    test::Child([](test::Pipe&) { test::Pair().warm_up(); }).join();
}

TEST(UnservedUser, DoesNotFloodTheLog) {
    if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
    const test::LogCapture log;
    const test::DaemonProcess daemon({"--allow-user", "12345"});
    test::Child([](test::Pipe&) {
        const Settings settings = Settings::from_environment();
        test::check_system(seteuid(65534));
        for (int i = 0; i < 100; ++i)
            EXPECT_EQ(next_error(shm::Socket::dial(settings.proxy_socket), settings), FI_EACCES);
        test::check_system(seteuid(0));
    }).join();
    EXPECT_EQ(log.lines_with("is not served").size(), 20U);
    EXPECT_EQ(log.lines_with("no more such lines").size(), 1U);
}

} // namespace
