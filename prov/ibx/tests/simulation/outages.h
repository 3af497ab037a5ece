// The faults of the whole-system simulation that a job has to survive.
#pragma once

#include "simulation/dice.h"
#include "simulation/hosts.h"

namespace ibx::simulation {

// The outages of one round. Each either ends well within the timeouts, or leaves every two hosts a path.
class Outages {
public:
    // `all_connected`: nobody has a first contact to make, which would need the port that its peer is named
    // after.
    Outages(const Hosts& hosts, Dice& dice, bool all_connected);

    // Breaks something of the host's. True if it has removed an adapter.
    bool strike(size_t host);
    // Lets time pass, as far as the timeouts leave room for it.
    void wait();
    void end_a_brief_one();
    void end_the_brief_ones();

private:
    enum class Kind { cable, port, adapter };

    struct Outage {
        Kind kind;
        int adapter;
    };

    void fail_a_queue_pair(size_t host, bool by_its_completion_queue);
    void begin(Outage outage);
    static void set(Outage outage, bool working);

    const Hosts& hosts_;
    Dice& dice_;
    bool all_connected_;
    Span time_left_;
    std::vector<Outage> brief_;
    std::set<int> gone_; // until the round is over
};

// Ends every outage of the adapter, of whatever kind.
void repair(int adapter);

} // namespace ibx::simulation
