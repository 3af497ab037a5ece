#pragma once

#include <map>
#include <set>

#include "loop.h"

// The verbs links that the daemon opens for one client.
namespace ibx::proxyd {

// One adapter port's verbs link. It must not be destroyed while a batch of events is in hand.
class Adapter {
public:
    Adapter(Loop& loop, const Port& port, const Settings& settings)
        : link_(loop, verbs_driver().open(port, settings).open_link(), Loop::DrivenLink::Side::adapter) {}

    const Loop::DrivenLink& link() const { return link_; }

private:
    Loop::DrivenLink link_;
};

// One client's verbs links. They are its own, since a link's connections share its send budget and its
// connects in flight. A link is open only while connections use it.
class Adapters {
public:
    using PortName = std::pair<std::string, unsigned>; // a device and a port's number

    Adapters(Loop& loop, const Settings& settings) : loop_(loop), settings_(settings) {}

    std::shared_ptr<Adapter> share(const std::string& device, unsigned port_number); // throws Failure
    std::set<PortName> in_use() const;

private:
    Loop& loop_;
    const Settings& settings_;
    std::map<PortName, std::weak_ptr<Adapter>> opened_;
};

} // namespace ibx::proxyd
