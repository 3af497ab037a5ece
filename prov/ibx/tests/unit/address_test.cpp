#include "support/net/address.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <cstring>

namespace ibx {
namespace {

Address address_of(const char* host) {
    Address::Ip ip{};
    const sa_family_t family = std::strchr(host, ':') ? AF_INET6 : AF_INET;
    inet_pton(family, host, ip.data());
    return {family, ip, 7};
}

TEST(Address, CarriesATokenInItsNameAndNowhereElse) {
    for (const char* host : {"192.0.2.1", "2001:db8::1", "fe80::1"}) {
        const Address plain = address_of(host);
        const Address marked = plain.with_token(Token{0x1122'3344'5566'7788});
        const SocketName name = marked.name();
        const Address parsed = Address::from(&name, marked.size()).value();

        EXPECT_NE(marked.token(), Token::none) << host;
        EXPECT_EQ(parsed.token(), marked.token()) << host;
        EXPECT_EQ(parsed, plain) << host;
        EXPECT_EQ(parsed.text(), plain.text());
        EXPECT_EQ(std::memcmp(parsed.get(), plain.get(), plain.size()), 0) << host;
    }
}

TEST(Address, TakesNoLeftoverBytesForAToken) {
    sockaddr_in four;
    std::memset(&four, 0xa5, sizeof four);
    four.sin_family = AF_INET;
    EXPECT_EQ(Address::from(&four, sizeof four).value().token(), Token::none);

    sockaddr_in6 six = address_of("2001:db8::1").name().v6;
    six.sin6_scope_id = 2;
    EXPECT_EQ(Address::from(&six).value().token(), Token::none);
}

TEST(Address, CarriesALocatorBesideItsToken) {
    const Address gid(AF_IB, address_of("fe80::2:c903:1:2").ip(), 7);
    for (const Address& plain : {address_of("192.0.2.1"), address_of("fe80::1"), gid}) {
        const Locator locator = plain == gid ? Locator{0xabcd07, 0x1234, 0x8001} : Locator{0xabcd07};
        const Address marked = plain.with_locator(locator).with_token(Token{0x1122'3344'5566'7788});
        const SocketName name = marked.name();
        const Address parsed = Address::from(&name, marked.size()).value();

        EXPECT_EQ(parsed, plain);
        EXPECT_EQ(parsed.locator(), locator) << plain.text();
        EXPECT_EQ(parsed.token(), plain == gid ? Token{0x3344'5566'7788} : Token{0x5566'7788});
        EXPECT_EQ(parsed.with_scope_of(address_of("fe80::2")).with_port(0).locator(), locator);
        EXPECT_FALSE(Address::from(&name, marked.size() - 1));
    }
    EXPECT_NE(gid, address_of("fe80::2:c903:1:2"));
    EXPECT_EQ(sizeof(Address), 36U);
}

TEST(Address, LeavesALocatorOutOfAnIpv4NameWhosePortDoesNotCompleteIt) {
    const Address address = address_of("192.0.2.1").with_locator({0xabcd08});
    const SocketName name = address.name();
    EXPECT_FALSE(address.name_holds_locator());
    EXPECT_FALSE(Address::from(&name).value().locator());
}

} // namespace
} // namespace ibx
