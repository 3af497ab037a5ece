#include "support/parse.h"

#include <charconv>
#include <cmath>
#include <optional>

#include "support/failure.h"

namespace ibx {
namespace {

using Words = std::initializer_list<std::string_view>;

struct Unit {
    Words spellings;
    double factor;
};

bool among(std::string_view text, Words words) {
    for (const std::string_view word : words) {
        if (equal_ignoring_case(text, word)) return true;
    }
    return false;
}

std::optional<double> parse_quantity(std::string_view text, std::initializer_list<Unit> units) {
    text = trimmed(text);
    const bool hexadecimal = equal_ignoring_case(text.substr(0, 2), "0x");
    double number = 0;
    const auto [rest, error] =
        std::from_chars(text.begin() + (hexadecimal ? 2 : 0), text.end(), number,
                        hexadecimal ? std::chars_format::hex : std::chars_format::general);
    if (error != std::errc{} || !std::isfinite(number) || number < 0) return std::nullopt;
    for (const Unit& unit : units) {
        if (among(trimmed({rest, text.end()}), unit.spellings)) return number * unit.factor;
    }
    return std::nullopt;
}

} // namespace

std::string_view trimmed(std::string_view text) {
    constexpr std::string_view kBlanks = " \t\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
    return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

size_t parse_size(std::string_view text, size_t least, size_t most) {
    const auto size = parse_quantity(text, {{{"", "b"}, 1},
                                            {{"k", "kb", "ki", "kib"}, 0x1p10},
                                            {{"m", "mb", "mi", "mib"}, 0x1p20},
                                            {{"g", "gb", "gi", "gib"}, 0x1p30},
                                            {{"t", "tb", "ti", "tib"}, 0x1p40}});
    if (!size || (*size < 1024 && *size != std::floor(*size))) {
        if (most < 1024) fail(FI_EINVAL, "expected a whole number from ", least, " to ", most);
        fail(FI_EINVAL, "expected a whole number such as 4096, 64k or 1MiB");
    }
    if (*size < static_cast<double>(least)) fail(FI_EINVAL, "the least allowed is ", least);
    if (trimmed(text) == concat(most)) return most; // as a double, SIZE_MAX is one too many
    if (*size > static_cast<double>(most) || *size >= 0x1p64) fail(FI_EINVAL, "the most allowed is ", most);
    return static_cast<size_t>(*size);
}

Duration parse_duration(std::string_view text, std::chrono::seconds most) {
    const auto seconds = parse_quantity(text, {{{"ms", "msec"}, 1e-3},
                                               {{"", "s", "sec", "secs", "second", "seconds"}, 1},
                                               {{"m", "min", "mins", "minute", "minutes"}, 60},
                                               {{"h", "hour", "hours"}, 3600}});
    if (!seconds) fail(FI_EINVAL, "expected a time such as 500ms, 30s or 2min");
    if (*seconds < 1e-3 || *seconds > double(most.count())) {
        const auto [hours, rest] = std::div(most.count(), 3600L);
        fail(FI_EINVAL, "expected a time from 1ms to ", rest ? most.count() : hours, rest ? "s" : "h");
    }
    return Duration(std::llround(*seconds * 1e9));
}

bool parse_switch(std::string_view text) {
    if (among(trimmed(text), {"1", "on", "y", "yes", "true"})) return true;
    if (among(trimmed(text), {"0", "off", "n", "no", "false"})) return false;
    fail(FI_EINVAL, "expected 1 or 0 (or yes, no, on, off, true, false)");
}

size_t parse_word(std::string_view text, Words words) {
    std::string choices;
    for (const std::string_view& word : words) {
        if (equal_ignoring_case(trimmed(text), word)) return &word - words.begin();
        choices += concat(choices.empty() ? "" : ", ", word);
    }
    fail(FI_EINVAL, "expected one of ", choices);
}

} // namespace ibx
