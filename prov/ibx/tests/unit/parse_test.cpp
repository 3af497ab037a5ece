#include "support/parse.h"

#include <gtest/gtest.h>

#include "support/failure.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;

TEST(Parse, SizesAsPeopleTypeThem) {
    for (const char* text : {"65536", "64k", "64K", "64KiB", "64 kb", " 64k\r\n", "0x10000", "0.0625MiB"}) {
        EXPECT_EQ(parse_size(text), 65536U) << text;
    }
    for (const char* text : {"", "k", "-1", "1.5", "64 kilos", "64,000", "nan", "inf", "1e30", "0x"}) {
        EXPECT_THROW(parse_size(text), Failure) << text;
    }
    EXPECT_THROW(parse_size("1", 2, 8), Failure);
    EXPECT_THROW(parse_size("9", 2, 8), Failure);
}

TEST(Parse, TheMostAllowedIsAllowed) {
    EXPECT_EQ(parse_size("18446744073709551615"), SIZE_MAX);
    EXPECT_THROW(parse_size("18446744073709551616"), Failure);
}

TEST(Parse, ASmallNumberIsNotCalledASize) {
    try {
        ADD_FAILURE() << parse_size("-1", 0, 15);
    } catch (const Failure& failure) {
        EXPECT_STREQ(failure.what(), "expected a whole number from 0 to 15");
    }
}

TEST(Parse, DurationsAsPeopleTypeThem) {
    for (const char* text : {"90", "90s", "90000ms", "1.5min", "1.5 M", "90 seconds"}) {
        EXPECT_EQ(parse_duration(text), 90s) << text;
    }
    for (const char* text : {"", "0", "soon", "-1s", "5 days", "1e9h"}) {
        EXPECT_THROW(parse_duration(text), Failure) << text;
        for (const char* text : {"0", "11s"}) {
            try {
                parse_duration(text, 10s);
                ADD_FAILURE() << text;
            } catch (const Failure& failure) {
                EXPECT_STREQ(failure.what(), "expected a time from 1ms to 10s");
            }
        }
    }
}

TEST(Parse, WordsInAnyCase) {
    EXPECT_EQ(parse_word(" Verbs ", {"auto", "verbs"}), 1U);
    EXPECT_THROW(parse_word("verb", {"auto", "verbs"}), Failure);
    EXPECT_TRUE(parse_switch("YES"));
    EXPECT_FALSE(parse_switch("Off"));
    EXPECT_THROW(parse_switch("2"), Failure);
}

} // namespace
} // namespace ibx
