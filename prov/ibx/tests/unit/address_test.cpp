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
        const sockaddr_in6 name = marked.name();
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

    sockaddr_in6 six = address_of("2001:db8::1").name();
    six.sin6_scope_id = 2;
    EXPECT_EQ(Address::from(&six).value().token(), Token::none);
}

} // namespace
} // namespace ibx
