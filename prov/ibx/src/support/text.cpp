#include "support/text.h"

#include <strings.h>

#include <cstdio>

namespace ibx {

std::string hex(unsigned long long number) {
    char digits[20];
    std::snprintf(digits, sizeof digits, "0x%llx", number);
    return digits;
}

std::string quote(std::string_view text) {
    std::string result = "\"";
    for (const unsigned char letter : text) {
        const bool plain = letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
        char spelling[5];
        std::snprintf(spelling, sizeof spelling, plain ? "%c" : "\\x%02x", letter);
        result += spelling;
    }
    return result + '"';
}

bool equal_ignoring_case(std::string_view left, std::string_view right) {
    return left.size() == right.size() && strncasecmp(left.data(), right.data(), left.size()) == 0;
}

} // namespace ibx
