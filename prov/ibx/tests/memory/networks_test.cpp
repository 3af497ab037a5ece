// Which network fi_getinfo offers, on hosts whose ports are not alike.
#include <arpa/inet.h>

#include "harness/harness.h"
#include "machine.h"
#include "sim/control.h"

namespace ibx::test {
namespace {

// Two ports share the fastest InfiniBand network. The Ethernet is faster still.
void set_up_unlike_ports() {
    sim::reset({.adapters = 4,
                .ports = {{.ethernet = true,
                           .gigabits = 400,
                           .interface = "eth0",
                           .ipv4 = "10.0.0.1",
                           .ipv6 = "fd00:a::1"},
                          {.gigabits = 200, .interface = "ib1", .ipv4 = "192.0.2.1", .ipv6 = "fd00:b::1"},
                          {.gigabits = 100, .interface = "ib2", .ipv4 = "172.16.0.1", .ipv6 = "fd00:c::1"},
                          {.gigabits = 200, .interface = "ib3", .ipv4 = "192.0.2.2", .ipv6 = "fd00:b::2"}}});
}

// The domains of all entries, or the error.
std::string offered(const Info& hints = hints_for({}), const char* node = nullptr, uint64_t flags = 0) {
    Info first;
    const int result = fi_getinfo(kApiVersion, node, nullptr, flags, hints.get(), out(first));
    std::string names;
    for (const fi_info* entry = first.get(); entry; entry = entry->next)
        names.append(names.empty() ? "" : " ").append(entry->domain_attr->name);
    return result == 0 ? names : "nothing";
}

void on_node(int home, void (*body)(int home)) {
    Child([=](Pipe&) {
        const FourNodeMachine machine(stay_on_this_cpu(), home);
        set_up_unlike_ports();
        body(home);
    }).join();
}

TEST(Networks, EveryRankIsOfferedTheBestOneAloneAndItsNearestPortFirst) {
    for (int home = 0; home < 4; ++home) {
        on_node(home, [](int node) { EXPECT_EQ(offered(), node == 3 ? "sim3 sim1" : "sim1 sim3"); });
    }
}

TEST(Networks, TheSubnetBreaksATieAndALinkLocalAddressComesLast) {
    on_node(0, [](int) {
        sim::reset({.adapters = 2, .ports = {{.ipv4 = "10.0.2.1"}, {.ipv4 = "10.0.1.1"}}});
        EXPECT_EQ(offered(), "sim1");
        sim::reset({.adapters = 2, .ports = {{.gigabits = 400, .ipv6 = "fe80::1"}, {.ipv4 = "10.0.1.1"}}});
        const Setting devices("FI_IBX_DEVICES", "fe80::/10,sim1");
        EXPECT_EQ(offered(), "sim1");
    });
}

TEST(Networks, AProgramGetsThePortThatItNames) {
    on_node(1, [](int) {
        Info hints = hints_for({});
        hints->domain_attr->name = strdup("sim0");
        EXPECT_EQ(offered(hints), "sim0");
        hints = hints_for({});
        hints->fabric_attr->name = strdup("172.16.0.0/24");
        EXPECT_EQ(offered(hints), "sim2");
        hints = hints_for({});
        EXPECT_EQ(offered(hints, "10.0.0.1", FI_SOURCE), "sim0");
        EXPECT_EQ(offered(hints, "10.0.0.77"), "sim0");
        EXPECT_EQ(offered(hints, "fd00:c::77"), "sim2");
    });
}

void set_up_a_child_interface() {
    sim::reset({.ports = {{.interface = "ib0", .ipv4 = "192.0.2.1", .child_ipv4 = "198.51.100.1"}}});
}

std::string network_and_source(const Info& hints, const char* node = nullptr, uint64_t flags = 0) {
    const Info info = first_info(hints.get(), node, nullptr, flags);
    const auto* source = static_cast<const sockaddr_in*>(info->src_addr);
    return std::string(info->fabric_attr->name) + " " + inet_ntoa(source->sin_addr);
}

TEST(Networks, AProgramGetsTheChildInterfaceThatItNames) {
    on_node(0, [](int) {
        set_up_a_child_interface();
        const char* const parent = "192.0.2.0/24 192.0.2.1";
        const char* const child = "198.51.100.0/24 198.51.100.1";
        const Info hints = hints_for({});
        EXPECT_EQ(network_and_source(hints), parent);
        EXPECT_EQ(network_and_source(hints, "192.0.2.77"), parent);
        EXPECT_EQ(network_and_source(hints, "198.51.100.77"), child);
        EXPECT_EQ(network_and_source(hints, "198.51.100.1", FI_SOURCE), child);
        hints->fabric_attr->name = strdup("198.51.100.0/24");
        ASSERT_EQ(network_and_source(hints), child);

        const auto domain = std::make_shared<Domain>(first_info(hints.get()));
        Node sender(domain, {}), receiver(domain, {});
        EXPECT_EQ(receiver.name().host(), "198.51.100.1");
    });
}

TEST(Devices, AChildInterfaceCarriesTheJobThatNamesIt) {
    on_node(0, [](int) {
        for (const char* list : {"ib0.100", "198.51.100.0/24", "^ib0"}) {
            set_up_a_child_interface();
            const Setting devices("FI_IBX_DEVICES", list);
            Pair pair;
            EXPECT_EQ(pair.a.name().host(), "198.51.100.1") << list;
            pair.warm_up();
        }
    });
}

TEST(TrafficClass, ADscpInTheHintsIsThatOfTheWholeDomain) {
    on_node(0, [](int) {
        for (const bool of_domain : {true, false}) {
            sim::reset({.ports = {{.ethernet = true}}});
            const Options msg{.type = FI_EP_MSG};
            const Info hints = hints_for(msg);
            (of_domain ? hints->domain_attr->tclass : hints->tx_attr->tclass) = fi_tc_dscp_set(26);
            const auto domain = std::make_shared<Domain>(first_info(hints.get()));
            Listener listener(msg, first_info(hints.get()));
            Node client(domain, msg);
            const auto server = connect(client, listener, listener.name());
            EXPECT_EQ(sim::queue_pairs().at(0).type_of_service, 104);

            const Info other = first_info(hints_for(msg).get());
            other->tx_attr->tclass = fi_tc_dscp_set(10);
            Owned<fid_ep> ep;
            EXPECT_EQ(fi_endpoint(domain->domain.get(), other.get(), out(ep), nullptr), -FI_EINVAL);

            const Setting type_of_service("FI_IBX_TOS", "40");
            EXPECT_EQ(offered(hints), "nothing");
        }
    });
}

TEST(RelaxedOrdering, IsForMessagesAndNotForRma) {
    on_node(0, [](int) {
        const Setting relaxed("FI_IBX_RELAXED_ORDERING", "1");
        sim::reset();
        Pair pair;
        pair.warm_up();
        const auto registered_by = [](const auto& action) {
            const sim::Counters before = sim::counters();
            action();
            const sim::Counters after = sim::counters();
            return std::pair<int, int>(after.registrations - before.registrations,
                                       after.relaxed_registrations - before.relaxed_registrations);
        };
        EXPECT_EQ(registered_by([&] { exchange(pair.a, pair.to_b, pair.b, kMiB); }), std::pair(2, 2));
        Bytes target(kMiB);
        const Bytes source = pattern(kMiB, 1);
        const auto write = [&] {
            const Region region = pair.b.expose(target);
            pair.a.finish(pair.a.write(pair.to_b, source, region.remote, FI_DELIVERY_COMPLETE));
        };
        EXPECT_EQ(registered_by(write), std::pair(2, 0));
    });
}

TEST(Devices, AreChosenAsPeopleTypeThem) {
    on_node(1, [](int) {
        const std::pair<const char*, const char*> cases[] = {
            {"all", "sim1 sim3"},         {"sim0", "sim0"},
            {"SIM2:1", "sim2"},           {"sim2/1", "sim2"},
            {" sim0:1 , IB2, ", "sim2"},  {"eth0 ib3", "sim3"},
            {"10.0.0.0/8", "sim0"},       {"172.16.0.9/12", "sim2"},
            {"192.0.2.2", "sim3"},        {"FD00:C::/64", "sim2"},
            {"[fd00:a::1]", "sim0"},      {"^ib1", "sim3"},
            {"^ib1,ib3", "sim2"},         {"^ sim1, ^sim3", "sim2"},
            {"^192.0.2.0/24", "sim2"},    {"192.0.2.0/24,^sim1", "sim3"},
            {"^fd00:b::/64", "sim1 sim3"}};
        for (const auto& [list, expected] : cases) {
            const Setting devices("FI_IBX_DEVICES", list);
            EXPECT_EQ(offered(), expected) << list;
        }
    });
}

TEST(Devices, ASubnetChoosesTheAddressToo) {
    on_node(1, [](int) {
        const Setting devices("FI_IBX_DEVICES", "fd00:c::/48");
        Pair pair;
        EXPECT_TRUE(pair.a.name().host().starts_with("fd00:c::1")) << pair.a.name().host();
        EXPECT_STREQ(pair.a.info().fabric_attr->name, "fd00:c::/64");
        pair.warm_up();
    });
}

TEST(Devices, AMistakeIsAnErrorThatListsWhatIsThere) {
    on_node(1, [](int) {
        const Setting link("FI_IBX_LINK", "auto");
        sim::set_port(2, false);
        for (const char* list : {"mlx5_0", "sim1:2", "ib1,ib9", "^ib9", "11.0.0.0/8", "sim2", "^0.0.0.0/0"}) {
            const Setting devices("FI_IBX_DEVICES", list);
            const LogCapture log;
            EXPECT_EQ(offered(), "nothing") << list;
            const auto lines = log.lines_with("FI_IBX_DEVICES");
            ASSERT_EQ(lines.size(), 1U) << list;
            EXPECT_NE(lines[0].find("sim2:1 (down ib2 172.16.0.1/24 fd00:c::1/64)"), std::string::npos)
                << lines[0];
        }
    });
}

TEST(Devices, BindDomainsAndPassiveEndpointsToo) {
    on_node(1, [](int) {
        const Options msg{.type = FI_EP_MSG};
        Info on_ethernet = first_info(hints_for(msg).get(), "10.0.0.1", nullptr, FI_SOURCE);
        Node outsider(std::make_shared<Domain>(Info(fi_dupinfo(on_ethernet.get()))), msg);
        const Setting devices("FI_IBX_DEVICES", "^eth0");
        EXPECT_THROW(Domain(std::move(on_ethernet)), std::runtime_error);

        Listener listener(msg, first_info(hints_for(msg).get(), nullptr, "7000", FI_SOURCE));
        const Address excluded = Address::parse("10.0.0.1", 7000);
        check(fi_connect(outsider.ep(), &excluded.storage, nullptr, 0));
        EXPECT_EQ(next_event(outsider.eq.get()).error, FI_ECONNREFUSED);
        Node client(msg);
        connect(client, listener, listener.name());
    });
}

} // namespace
} // namespace ibx::test
