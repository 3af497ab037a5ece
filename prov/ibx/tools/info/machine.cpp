#include "info/machine.h"

#include "info/siblings.h"
#include "link/port_choice.h"
#include "link/verbs/ports.h"
#include "support/failure.h"

namespace ibx::info {

Machine::Machine()
    : settings(Settings::from_environment()),
      cache(CacheLimits::from_environment()),
      sibling_read_error(try_reading_a_sibling()) {
    if (sibling_read_error) give_up_reading_memory();
    try {
        ports = verbs::find_ports(settings);
    } catch (const Failure& failure) {
        ports_failure = failure.what();
    }
    if (settings.link == LinkChoice::shm) return;
    try {
        offered = wants_adapter() ? ports : adapter_ports(settings);
    } catch (const Failure&) {
        return; // the loopback through the proxy tells why
    }
    try {
        selected = select_ports(offered, settings.devices);
    } catch (const Failure& failure) {
        selection_failure = failure.what();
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
    for (const Port& port : selected) {
        if (wants_adapter() && is_usable(port)) routes.push_back({"verbs", &port});
    }
    return routes;
}

} // namespace ibx::info
