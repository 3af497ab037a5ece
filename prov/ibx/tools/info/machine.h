#pragma once

#include "info/loopback.h"
#include "link/drivers.h"
#include "memory/registration_cache.h"
#include "support/text.h"

namespace ibx::info {

inline std::string name_of(const Port& port) { return concat(port.device, ":", port.number); }

// What ibx has to work with here, as this user and with this environment.
struct Machine {
    Machine();

    // The links that FI_IBX_LINK allows, with each port that can carry traffic.
    std::vector<Route> routes() const;
    bool wants_adapter() const;
    bool wants_shared_memory() const;

    Settings settings;
    CacheLimits cache;
    int sibling_read_error; // errno of process_vm_readv between two processes, such as two ranks
    std::vector<Port> ports;
    std::string ports_failure; // why they could not be listed, if so

    std::vector<Port> offered;     // to this process by its link, which may be the proxy
    std::vector<Port> selected;    // what FI_IBX_DEVICES leaves of those
    std::string selection_failure; // why it leaves none, if so
};

} // namespace ibx::info
