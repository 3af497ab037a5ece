#pragma once

#include <map>

#include "loop.h"

namespace ibx::proxyd {

// One adapter port's verbs link. It must not be destroyed while a batch of events is in hand.
class Adapter {
public:
    Adapter(Loop& loop, const Port& port, const Settings& settings)
        : link_(loop, verbs_driver().open(port, settings), Loop::DrivenLink::Side::adapter) {}

    const Loop::DrivenLink& link() const { return link_; }

    // Every connection tells of the same failure, which is logged once.
    void report_failure(std::string_view reason) noexcept;

private:
    Loop::DrivenLink link_;
    bool failed_ = false;
};

// An adapter is open only while connections use it. Its failure ends them all, so the next one opens it
// afresh.
class Adapters {
public:
    Adapters(Loop& loop, const Settings& settings) : loop_(loop), settings_(settings) {}

    std::shared_ptr<Adapter> share(const std::string& device, unsigned port_number); // throws Failure

private:
    Loop& loop_;
    const Settings& settings_;
    std::map<std::pair<std::string, unsigned>, std::weak_ptr<Adapter>> opened_;
};

} // namespace ibx::proxyd
