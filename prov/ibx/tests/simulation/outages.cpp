#include "simulation/outages.h"

#include <algorithm>

namespace ibx::simulation {

// Outages may follow each other with no time to reconnect between them, so it is their sum that is bounded.
Outages::Outages(const Hosts& hosts, Dice& dice, bool all_connected)
    : hosts_(hosts),
      dice_(dice),
      all_connected_(all_connected),
      time_left_((all_connected ? kPeerTimeout : kConnectTimeout) / 2) {}

bool Outages::strike(size_t host) {
    const std::vector<int>& adapters = hosts_.adapters_of(host);
    const int adapter = adapters[dice_.below(adapters.size())];
    const size_t roll = dice_.below(10);
    if (roll < 4) {
        fail_a_queue_pair(host, roll == 0);
    } else if (roll == 4) {
        sim::fail_completion_queues(adapter);
    } else if (!gone_.contains(adapter)) {
        const Kind kind = dice_.pick({Kind::cable, Kind::cable, Kind::port, Kind::adapter});
        begin({kind, adapter});
        return kind == Kind::adapter;
    }
    return false;
}

// The newest is the one that a resume is setting up.
void Outages::fail_a_queue_pair(size_t host, bool by_its_completion_queue) {
    auto pairs = sim::queue_pairs();
    std::erase_if(pairs,
                  [&](const sim::QueuePairInfo& pair) { return hosts_.host_of(pair.adapter) != host; });
    if (pairs.empty()) return;
    const uint32_t number = (dice_.one_in(2) ? pairs.back() : pairs[dice_.below(pairs.size())]).number;
    if (by_its_completion_queue) sim::fail_completion_queue_of(number);
    sim::fail_queue_pair(number);
}

void Outages::begin(Outage outage) {
    set(outage, false);
    std::set<int> gone = gone_;
    gone.insert(outage.adapter);
    const bool is_named = outage.adapter == hosts_.adapters_of(hosts_.host_of(outage.adapter)).front();
    if (dice_.one_in(2) && (all_connected_ || !is_named) && hosts_.are_connected_without(gone)) {
        gone_ = gone;
    } else {
        brief_.push_back(outage);
    }
}

void Outages::set(Outage outage, bool working) {
    switch (outage.kind) {
        case Kind::cable:
            return sim::set_cable(outage.adapter, working);
        case Kind::port:
            return sim::set_port(outage.adapter, working);
        case Kind::adapter:
            if (working) return sim::restore_adapter(outage.adapter);
            return sim::remove_adapter(outage.adapter);
    }
}

void Outages::wait() {
    const Span span = std::min(time_left_, dice_.pick<Span>({1ms, 50ms, 700ms, kPeerTimeout}));
    time_left_ -= span;
    pass(span);
}

void Outages::end_a_brief_one() {
    if (brief_.empty()) return;
    const auto outage = brief_.begin() + dice_.below(brief_.size());
    set(*outage, true);
    brief_.erase(outage);
}

void Outages::end_the_brief_ones() {
    while (!brief_.empty()) end_a_brief_one();
}

void repair(int adapter) {
    sim::restore_adapter(adapter);
    sim::set_cable(adapter, true);
    sim::set_port(adapter, true);
}

} // namespace ibx::simulation
