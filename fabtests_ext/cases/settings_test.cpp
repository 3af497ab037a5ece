// Settings as people type them, and the statistics.
#include "cases/common.h"

namespace ibx::test {
namespace {

bool goes_by_rendezvous(Pair& pair, size_t size) {
    const uint64_t before = pair.a.statistic("rendezvous_sends");
    exchange(pair.a, pair.to_b, pair.b, size);
    return pair.a.statistic("rendezvous_sends") > before;
}

int discover() {
    Info info;
    return fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints_for({}).get(), out(info));
}

TEST(Settings, SizesTakeTheUsualSuffixes) {
    for (const char* text : {"2048", "2k", "2K", "2KiB", "2 kB", " 2k "}) {
        SCOPED_TRACE(text);
        const Setting limit("FI_IBX_EAGER_LIMIT", text);
        Pair pair;
        pair.warm_up();
        EXPECT_FALSE(goes_by_rendezvous(pair, 2048));
        EXPECT_TRUE(goes_by_rendezvous(pair, 2049));
    }
}

TEST(Settings, CommonSpellingsAreUnderstood) {
    const std::pair<const char*, const char*> spellings[] = {
        {"FI_IBX_CONNECT_TIMEOUT", "500ms"},
        {"FI_IBX_CONNECT_TIMEOUT", "30s"},
        {"FI_IBX_PEER_TIMEOUT", "2m"},
        {"FI_IBX_PEER_TIMEOUT", "1.5s"},
        {"FI_IBX_UNEXPECTED_BYTES", "1g"},
        {"FI_IBX_RENDEZVOUS", "WRITE"},
        {"FI_IBX_STATS", "true"},
        {"FI_IBX_STATS", "off"},
        {"FI_IBX_STATS", "Yes"},
        {"FI_IBX_CREDITS", ""},
    };
    for (const auto& [name, value] : spellings) {
        const Setting setting(name, value);
        const LogCapture log;
        EXPECT_EQ(discover(), 0) << name << "=" << value;
        EXPECT_TRUE(log.lines_with(name).empty()) << name << "=" << value;
    }
}

TEST(Settings, ABadValueIsRefusedWithALineThatNamesIt) {
    const std::pair<const char*, const char*> mistakes[] = {
        {"FI_IBX_LINK", "ethernet"},
        {"FI_IBX_RENDEZVOUS", "pull"},
        {"FI_IBX_CREDITS", "1"},
        {"FI_IBX_CREDITS", "-4"},
        {"FI_IBX_CREDITS", "many"},
        {"FI_IBX_EAGER_LIMIT", "12 parsecs"},
        {"FI_IBX_CONNECT_TIMEOUT", "soon"},
        {"FI_IBX_UNEXPECTED_BYTES", "99999999999999999999g"},
        {"FI_IBX_STATS", "perhaps"},
        {"FI_IBX_RECEIVE_BUFFERS", "%s%n"},
        {"FI_IBX_DEVICES", "10.0.0.0/33"},
        {"FI_IBX_DEVICES", "10.0/8"},
        {"FI_IBX_DEVICES", "10.0.0.0/"},
        {"FI_IBX_DEVICES", "ib0,^"},
    };
    for (const auto& [name, value] : mistakes) {
        const Setting setting(name, value);
        const LogCapture log;
        EXPECT_LT(discover(), 0) << name << "=" << value;
        const auto lines = log.lines_with(name);
        ASSERT_FALSE(lines.empty()) << name << "=" << value;
        EXPECT_NE(lines[0].find(value), std::string::npos) << lines[0];
    }
}

TEST(Settings, AValueCannotForgeALogLine) {
    const Setting setting("FI_IBX_LINK", "shm\nibx: forged=1");
    const LogCapture log;
    EXPECT_LT(discover(), 0);
    EXPECT_EQ(log.text().find("\nibx: forged"), std::string::npos);
}

TEST(Settings, AreListedByLibfabricWithHelp) {
    fi_param* parameters = nullptr;
    int count = 0;
    check(fi_getparams(&parameters, &count));
    std::string listed;
    for (const fi_param& parameter : std::span(parameters, count))
        if (std::strlen(parameter.help_string) > 0) listed.append(parameter.name).append(" ");
    fi_freeparams(parameters);
    for (const char* name : {"FI_IBX_LINK ", "FI_IBX_STATS ", "FI_IBX_NUMA_NODE ", "FI_IBX_CREDITS "})
        EXPECT_NE(listed.find(name), std::string::npos) << name;
}

// This is the test of the setting through the proxy.
TEST(Settings, DevicesAreCheckedAgainstThePortsOfTheLink) {
    if (on_shm()) GTEST_SKIP() << "shared memory has no adapter";
    const std::string domain = first_info(hints_for({}).get())->domain_attr->name;
    const auto result_with = [](const std::string& list) {
        const Setting devices("FI_IBX_DEVICES", list.c_str());
        return discover();
    };
    EXPECT_EQ(result_with(domain), 0);
    const LogCapture log;
    EXPECT_LT(result_with("no_such_device"), 0);
    EXPECT_LT(result_with(domain + ",^" + domain), 0);
    EXPECT_EQ(log.lines_with("there are: ").size(), 2U) << log.text();
}

TEST(Settings, ApplicationKeysCanBeRefused) {
    const Setting keys("FI_IBX_APPLICATION_KEYS", "0");
    EXPECT_EQ(discover(), 0);
    Info info;
    EXPECT_EQ(fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints_for({.mr_mode = 0}).get(), out(info)),
              -FI_ENODATA);
}

TEST(Settings, PeersThatDifferWorkTogether) {
    std::optional<Node> frugal;
    {
        const Setting limit("FI_IBX_EAGER_LIMIT", "1k");
        const Setting credits("FI_IBX_CREDITS", "2");
        const Setting rendezvous("FI_IBX_RENDEZVOUS", "write");
        const Setting buffers("FI_IBX_RECEIVE_BUFFERS", "strict");
        frugal.emplace();
    }
    Node plain;
    const fi_addr_t to_plain = frugal->insert(plain.name());
    const fi_addr_t to_frugal = plain.insert(frugal->name());
    for (const size_t size : telling_sizes()) {
        exchange(*frugal, to_plain, plain, size);
        exchange(plain, to_frugal, *frugal, size);
    }
}

TEST(Statistics, OneLinePerEndpointAtClose) {
    const Setting stats("FI_IBX_STATS", "1");
    const LogCapture log;
    Pair().warm_up();
    const auto lines = log.lines_with("verbs_frames=");
    ASSERT_EQ(lines.size(), 2U);
    for (const std::string& line : lines) {
        EXPECT_TRUE(line.starts_with("ibx:")) << line;
        const std::string own = &line == &lines.front() ? peer_link(true) : variable("FI_IBX_LINK");
        for (const std::string link : {"verbs", "shm", "proxy"}) {
            EXPECT_NE(line.find(" " + link + "_frames="), std::string::npos) << line;
            EXPECT_EQ(line.find(" " + link + "_frames=0") == std::string::npos, link == own) << line;
        }
    }
}

TEST(Statistics, AHealthyRunPrintsNothing) {
    const Setting stats("FI_IBX_STATS", nullptr);
    const LogCapture log;
    {
        Pair pair;
        pair.warm_up();
        exchange(pair.a, pair.to_b, pair.b, kLarge);
    }
    EXPECT_EQ(log.text(), "");
}

TEST(Statistics, TheExtensionChecksItsArguments) {
    Pair pair;
    pair.warm_up();
    fid_ep* ep = pair.a.ep();
    void* found = nullptr;
    EXPECT_LT(fi_open_ops(&ep->fid, "ibx_ops_0", 0, &found, nullptr), 0);
    check(fi_open_ops(&ep->fid, FI_IBX_OPS, 0, &found, nullptr));
    const auto& ops = *static_cast<fi_ibx_ops*>(found);

    uint64_t value = 0;
    EXPECT_EQ(ops.statistic(ep, "no_such_count", &value), -FI_ENOENT);
    char text[9] = "########";
    EXPECT_GT(ops.statistics(ep, nullptr, 0), 8);
    EXPECT_GT(ops.statistics(ep, text, 4), 8);
    EXPECT_STREQ(text + 4, "####");
    EXPECT_EQ(std::strlen(text), 3U);
    EXPECT_NE(pair.a.dump().find(std::to_string(pair.b.name().port())), std::string::npos) << pair.a.dump();
}

} // namespace
} // namespace ibx::test
