#include "support/siphash.h"

#include <gtest/gtest.h>

namespace ibx {
namespace {

// The key is the bytes 0 to 15, and the message the first of the same sequence, as in the paper's appendix.
TEST(SipHash, GivesThePublishedValues) {
    constexpr SipKey kKey{0x0706050403020100, 0x0f0e0d0c0b0a0908};
    std::array<std::byte, 15> message;
    for (size_t i = 0; i < message.size(); ++i) message[i] = std::byte(i);
    EXPECT_EQ(siphash(kKey, message), 0xa129ca6149be45e5U);
    EXPECT_EQ(siphash(kKey, {}), 0x726fdb47dd0e0e31U);
}

} // namespace
} // namespace ibx
