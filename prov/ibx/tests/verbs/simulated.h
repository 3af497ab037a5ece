#pragma once

#include "rig.h"
#include "sim/control.h"

namespace ibx::verbs_test {

// Starts with a fresh simulated adapter, and ends by checking that every verbs object is gone.
class Simulated : public testing::Test {
protected:
    void SetUp() override { sim::reset(); }
    void TearDown() override;
};

Port port_of_adapter(size_t adapter);
// The newest queue pair that accepted a connection.
uint32_t accepting_queue_pair();

} // namespace ibx::verbs_test
