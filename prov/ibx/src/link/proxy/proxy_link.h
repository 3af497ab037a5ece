#pragma once

#include "link/device.h"

namespace ibx::proxy {

// Frames go through a pair of the shm link's rings to ibx_proxyd, which has the verbs connection.
std::unique_ptr<Link> open_proxy_link(const Port& port, const Settings& settings);

} // namespace ibx::proxy
