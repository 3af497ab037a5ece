#include "info/machine.h"

#include "info/siblings.h"
#include "support/failure.h"

namespace ibx::info {

Machine::Machine()
    : settings(Settings::from_environment()),
      cache(CacheLimits::from_environment()),
      sibling_read_error(try_reading_a_sibling()) {
    if (sibling_read_error) give_up_reading_memory();
    try {
        ports = verbs_driver().ports(settings);
    } catch (const Failure& failure) {
        ports_failure = failure.what();
    }
}

bool Machine::wants_adapter() const {
    return settings.link == LinkChoice::automatic || settings.link == LinkChoice::verbs;
}

bool Machine::wants_shared_memory() const {
    return settings.link == LinkChoice::automatic || settings.link == LinkChoice::shm;
}

std::vector<Route> Machine::routes() const {
    if (settings.link == LinkChoice::proxy) return {{"proxy"}};
    std::vector<Route> routes;
    if (wants_shared_memory()) routes.push_back({"shm"});
    for (const Port& port : ports) {
        if (wants_adapter() && is_usable(port)) routes.push_back({"verbs", &port});
    }
    return routes;
}

} // namespace ibx::info
