#pragma once

#include <initializer_list>
#include <string_view>

#include "support/runtime.h"

// Values as people type them. Each function throws a Failure that says what it expected.
namespace ibx {

// "4096", "64k", "64 KiB", "1.5MB". Every unit is a power of 1024.
size_t parse_size(std::string_view text, size_t least = 0, size_t most = SIZE_MAX);

// "500ms", "30s", "2 min". A bare number is seconds.
Duration parse_duration(std::string_view text, std::chrono::seconds most = std::chrono::hours(1000));

bool parse_switch(std::string_view text);

// The position of `text` among `words`, in any case.
size_t parse_word(std::string_view text, std::initializer_list<std::string_view> words);

std::string_view trimmed(std::string_view text);

} // namespace ibx
