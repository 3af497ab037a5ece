#pragma once

#include <new>

#include "support/text.h"

struct fi_provider;

// Log lines, through libfabric's log in the provider and on stderr in the tools. Logging never throws.
namespace ibx::log {

// An error is printed whatever FI_LOG_LEVEL says, since a job that fails must say why.
enum class Level { error, warning, info };

void attach(const fi_provider& provider);
bool enabled(Level level) noexcept;
void write(Level level, const char* line) noexcept;

void print(Level level, const auto&... parts) noexcept {
    if (!enabled(level)) return;
    try {
        write(level, concat(parts...).c_str());
    } catch (const std::bad_alloc&) {
        write(level, "out of memory");
    }
}

void error(const auto&... parts) noexcept { print(Level::error, parts...); }
void warning(const auto&... parts) noexcept { print(Level::warning, parts...); }
void info(const auto&... parts) noexcept { print(Level::info, parts...); }

} // namespace ibx::log
