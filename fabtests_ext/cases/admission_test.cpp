// Who gets in: the token in a name, and authorization keys.

#include <netinet/in.h>

#include "common.h"

namespace ibx::test {
namespace {

constexpr char kOurKey[] = "a key of this job, 1f3a9c";
constexpr char kTheirKey[] = "a key of another job";

int outcome_of_a_send(Node& from, const Address& to) {
    return from.outcome(from.send(from.insert(to), {}, 1, FI_DELIVERY_COMPLETE)).err;
}

TEST(TokenOverTheNetwork, AStrangerWithAddressAndPortReadsNothing) {
    for (const int keys : {kApplicationKeys, kProviderKeys}) {
        Node owner({.mr_mode = keys});
        const Window secret(owner, 64, 1);
        Node stranger({.mr_mode = keys});
        Bytes loot = blank(64);
        const LogCapture log;
        const fi_addr_t target = stranger.insert(owner.name().without_token());
        EXPECT_EQ(stranger.outcome(stranger.read(target, loot, secret.remote)).err, FI_EACCES);
        EXPECT_TRUE(is_blank(loot));
        EXPECT_EQ(owner.statistic("peers") + owner.statistic("connections"), 0U);
        EXPECT_EQ(log.lines_with("lacks the token").size(), 1U);

        stranger.finish(stranger.read(stranger.insert(owner.name()), loot, secret.remote));
        check_pattern(loot, 1);
    }
}

TEST(TokenOverTheNetwork, AnotherEndpointsTokenIsNoUse) {
    Node owner, other, caller;
    const Address forged = other.name().with_port(owner.name().port());
    EXPECT_EQ(outcome_of_a_send(caller, forged), FI_EACCES);
    EXPECT_EQ(owner.statistic("peers"), 0U);
}

TEST(TokenOverTheNetwork, WhoeverTakesADeadPeersPortGetsNothing) {
    Pair pair;
    pair.warm_up();
    const Address name = pair.b.name();
    pair.b.endpoint.reset();
    Node squatter({.source = name.without_token()});
    wait_until("the end is noticed", [&] { return pair.a.dump().find("link=") == std::string::npos; });
    EXPECT_EQ(pair.a.outcome(pair.a.send(pair.to_b, {}, 1, FI_DELIVERY_COMPLETE)).err, FI_EACCES);
    EXPECT_EQ(squatter.statistic("connections"), 0U);
}

// The squatter does not listen on shared memory, just as if it were another user's.
TEST(TokenOnVerbs, NorIfThatPeerWasNeverReached) {
    const Address name = vacated_address();
    Node squatter({.source = name.without_token()});
    const Setting usual("FI_IBX_LINK", nullptr);
    Node caller;
    EXPECT_EQ(outcome_of_a_send(caller, name), FI_EACCES);
    EXPECT_EQ(squatter.statistic("connections"), 0U);
}

TEST(Token, AChosenPortIsPublic) {
    const Address name = vacated_address();
    Node server({.source = name});
    Node by_text, by_name;
    exchange(by_text, by_text.insert(name.without_token()), server, kSmall);
    exchange(by_name, by_name.insert(name), server, kSmall);
}

TEST(Token, SurvivesTheAddressVectorAndStaysOutOfAllText) {
    Pair pair;
    const LogCapture log;
    pair.warm_up();
    const Address name = pair.b.name();
    const Address bare = name.without_token();
    ASSERT_NE(std::memcmp(&name.storage, &bare.storage, name.size()), 0);

    Address found;
    size_t size = sizeof found.storage;
    check(fi_av_lookup(pair.a.av.get(), pair.to_b, &found.storage, &size));
    EXPECT_EQ(std::memcmp(&found.storage, &name.storage, name.size()), 0);

    const auto text_of = [&](const Address& address) {
        char text[128];
        size_t room = sizeof text;
        return std::string(fi_av_straddr(pair.a.av.get(), &address.storage, text, &room));
    };
    EXPECT_EQ(text_of(name), text_of(bare));
}

TEST(AuthorizationKey, AdmitsOnlyThoseWhoHaveItHoweverItIsGiven) {
    // The port is ibx's choice, and then the application's.
    for (const Address& source : {Address(), vacated_address().without_token()}) {
        Node server({.source = source, .endpoint_key = kOurKey});
        const LogCapture log;
        Node none, other({.endpoint_key = kTheirKey}), by_domain({.domain_key = kOurKey});
        EXPECT_EQ(outcome_of_a_send(none, server.name()), FI_EACCES);
        EXPECT_EQ(outcome_of_a_send(other, server.name()), FI_EACCES);
        EXPECT_EQ(outcome_of_a_send(server, none.name()), FI_EACCES);
        EXPECT_EQ(server.statistic("connections"), 0U);
        exchange(by_domain, by_domain.insert(server.name()), server, kSmall);

        const Setting job_key("FI_IBX_JOB_KEY", kOurKey);
        Node by_setting, overriding({.endpoint_key = kTheirKey});
        exchange(by_setting, by_setting.insert(server.name()), server, kLarge);
        exchange(by_setting, by_setting.insert(by_setting.name()), by_setting, kSmall);
        EXPECT_EQ(outcome_of_a_send(overriding, server.name()), FI_EACCES);

        EXPECT_FALSE(log.lines_with("authorization key").empty());
        EXPECT_EQ((log.text() + server.dump()).find(kOurKey), std::string::npos);
    }
}

TEST(AuthorizationKey, ClosesAPassiveEndpointBeforeTheApplicationSeesARequest) {
    const Options ours{.type = FI_EP_MSG, .endpoint_key = kOurKey};
    Listener listener(ours);
    const Address name = listener.name();
    for (const char* key : {static_cast<const char*>(nullptr), kTheirKey}) {
        const Node stranger({.type = FI_EP_MSG, .endpoint_key = key});
        check(fi_connect(stranger.ep(), &name.storage, nullptr, 0));
        EXPECT_EQ(next_event(stranger.eq.get()).error, FI_EACCES);
    }

    Node client(ours);
    size_t limit = 0, size = sizeof limit;
    check(fi_getopt(&listener.pep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size));
    EXPECT_EQ(limit, 32U);
    check(fi_connect(client.ep(), &name.storage, pattern(48, 1).data(), 48));
    const Event request = expect_event(listener.eq.get(), FI_CONNREQ);
    EXPECT_EQ(request.data, pattern(limit, 1));
    const auto server = listener.endpoint_for(request);
    check(fi_accept(server->ep(), pattern(48, 2).data(), 48));
    EXPECT_EQ(expect_event(client.eq.get(), FI_CONNECTED).data, pattern(limit, 2));
    expect_event(server->eq.get(), FI_CONNECTED);
    exchange(client, 0, *server, kLarge);
}

Region expose_for(Node& node, Buffer memory, std::string key) {
    const iovec range{memory.data(), memory.size()};
    fi_mr_attr attributes{};
    attributes.mr_iov = &range;
    attributes.iov_count = 1;
    attributes.access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    attributes.requested_key = 77;
    attributes.auth_key = reinterpret_cast<uint8_t*>(key.data());
    attributes.auth_key_size = key.size();
    Region region;
    check(fi_mr_regattr(node.domain->domain.get(), &attributes, 0, out(region.mr)));
    const bool virtual_addresses = node.info().domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    region.remote = {virtual_addresses ? reinterpret_cast<uintptr_t>(memory.data()) : 0,
                     fi_mr_key(region.mr.get())};
    return region;
}

TEST(AuthorizationKey, OfARegionKeepsOutThePeersOfTheDomainsOtherEndpoints) {
    for (const int keys : {kApplicationKeys, kProviderKeys}) {
        const Options open{.mr_mode = keys}, keyed{.mr_mode = keys, .endpoint_key = kOurKey};
        Node open_door(open);
        Node keyed_door(open_door.domain, keyed, first_info(hints_for(keyed).get()).get());
        Bytes memory = pattern(kLarge, 1), buffer = blank(kLarge);
        const Region region = expose_for(open_door, memory, kOurKey);

        Node outsider(open), insider(keyed);
        const fi_addr_t to_open = outsider.insert(open_door.name());
        EXPECT_EQ(outsider.outcome(outsider.read(to_open, buffer, region.remote)).err, FI_EACCES);
        EXPECT_EQ(outsider.outcome(outsider.write(to_open, View(buffer).first(8), region.remote)).err,
                  FI_EACCES);
        EXPECT_TRUE(is_blank(buffer));
        insider.finish(insider.read(insider.insert(keyed_door.name()), buffer, region.remote));
        check_pattern(buffer, 1);
    }
}

TEST(AuthorizationKey, ThatCannotBeEnforcedIsRefused) {
    const Node node({.domain_key = kOurKey});
    const Info other = first_info(hints_for({.endpoint_key = kTheirKey}).get());
    Owned<fid_ep> endpoint;
    EXPECT_EQ(fi_endpoint(node.domain->domain.get(), other.get(), out(endpoint), nullptr), -FI_EINVAL);

    const Info size_alone(fi_dupinfo(&node.info()));
    size_alone->ep_attr->auth_key_size = 8;
    EXPECT_EQ(fi_endpoint(node.domain->domain.get(), size_alone.get(), out(endpoint), nullptr), -FI_EINVAL);
}

TEST(AuthorizationKey, RefusalsAreRationedInTheLog) {
    const Node server({.endpoint_key = kOurKey});
    Node stranger;
    const LogCapture log;
    for (int count = 0; count < 30; ++count) ASSERT_EQ(outcome_of_a_send(stranger, server.name()), FI_EACCES);
    EXPECT_LE(log.lines_with("refused a connection").size(), 20U);
}

} // namespace
} // namespace ibx::test
