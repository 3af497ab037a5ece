// Where the buffers of a run lie. IBX_TEST_BUFFERS chooses, so that the same cases test host and GPU memory.
#pragma once

#include "harness/gpu.h"

#include <optional>

namespace ibx::test {

// What a buffer is first used for. An inject has no descriptor, so under FI_MR_HMEM its source is on the
// host.
enum class Use { source, sink, inject };

struct Placement {
    MemoryKind kind;
    int device;
};

// IBX_TEST_BUFFERS is set, so hints ask for FI_HMEM.
bool places_buffers();
// And IBX_TEST_MR_HMEM is 1, so they offer FI_MR_HMEM.
bool offers_mr_hmem();

// Draws one of the setting's places. Nothing means the host.
std::optional<Placement> draw_placement(Use use);
// Makes the draws of a case independent of the cases before it.
void seed_placements(uint64_t seed);

} // namespace ibx::test
