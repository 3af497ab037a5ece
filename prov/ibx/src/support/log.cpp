#include "support/log.h"

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>

#include <cstdio>

#include "support/threads/cancellation.h"

namespace ibx::log {
namespace {

const fi_provider* attached = nullptr; // null in the tools, which libfabric does not load

fi_log_level fabric_level(Level level) { return level == Level::info ? FI_LOG_INFO : FI_LOG_WARN; }

} // namespace

void attach(const fi_provider& provider) { attached = &provider; }

bool enabled(Level level) noexcept {
    return level == Level::error || (attached && fi_log_enabled(attached, fabric_level(level), FI_LOG_CORE));
}

void write(Level level, const char* line) noexcept {
    const Uncancellable uncancellable;
    if (attached) {
        fi_log(attached, fabric_level(level), FI_LOG_CORE, "ibx", 0, "%s\n", line);
    } else {
        std::fprintf(stderr, "%s\n", line);
    }
}

} // namespace ibx::log
