#pragma once

#include <deque>

#include "rig.h"
#include "sim/control.h"

namespace ibx::verbs_test {

// Starts with a fresh simulated adapter, and ends by checking that every verbs object is gone.
class Simulated : public testing::Test {
protected:
    void SetUp() override { sim::reset(); }
    void TearDown() override;
};

struct Crowd : Network {
    Crowd(size_t count, const Settings& settings) : Network(settings), callers(count), callees(count) {
        for (End& end : callers) dial(end);
        for (End& end : callees) end.adopt(b.link->accept(await_request(), bytes_of("welcome")));
        run_until([&] { return callers.back().up && callees.back().up; });
    }

    // Every caller sends as fast as it may.
    void flood(size_t frames, size_t size) {
        std::vector<size_t> sent(callers.size());
        run_until([&] {
            size_t arrived = 0;
            for (size_t index = 0; index < callers.size(); ++index) {
                while (sent[index] < frames && callers[index].try_send(pattern(size, sent[index])))
                    ++sent[index];
                arrived += callees[index].frames.size();
            }
            return arrived == frames * callers.size();
        });
    }

    std::deque<End> callers;
    std::deque<End> callees;
};

Port port_of_adapter(size_t adapter);
// The newest queue pair that accepted a connection.
uint32_t accepting_queue_pair();

} // namespace ibx::verbs_test
