#pragma once

namespace ibx {

// Sending, receiving and dispatching are each written once, as a template over these tiers. A faster tier
// leaves out cases at compile time. When it meets one it gives false, having changed nothing, and the next
// tries.
enum class Tier {
    inject,    // a short inject that needs no record, counter or queued completion; latency depends on it
    immediate, // any message in one frame, when nothing waits ahead of it
    general,
};

} // namespace ibx
