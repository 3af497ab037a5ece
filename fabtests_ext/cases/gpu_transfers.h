// What the cases share that allocate GPU memory themselves and move it.
#pragma once

#include "cases/common.h"

namespace ibx::test {

constexpr Options kWithHmem{.more_caps = FI_HMEM};

// Skips without a GPU. The simulated driver starts and ends with no counts, faults or changed settings.
class WithGpu : public testing::Test {
protected:
    void SetUp() override {
        SKIP_WITHOUT_GPU();
        reset_driver();
    }
    void TearDown() override { reset_driver(); }

private:
    static void reset_driver() {
        if (simulated_gpu() != nullptr) simulated_gpu()->reset();
    }
};

} // namespace ibx::test
