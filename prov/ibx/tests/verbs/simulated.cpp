#include "simulated.h"

namespace ibx::verbs_test {

void Simulated::TearDown() {
    EXPECT_TRUE(sim::live_objects() == sim::LiveObjects{});
    sim::reset();
}

Port port_of_adapter(size_t adapter) { return verbs_driver().ports(Settings::defaults()).at(adapter); }

uint32_t accepting_queue_pair() {
    uint32_t number = 0;
    for (const sim::QueuePairInfo& pair : sim::queue_pairs()) number = pair.connector ? number : pair.number;
    return number;
}

} // namespace ibx::verbs_test
