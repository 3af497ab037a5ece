#pragma once

#include "link/device.h"

// The client's end of the proxy. It owns no adapter: frames go through the shm link's rings to ibx_proxyd,
// which has the verbs connection.
namespace ibx::proxy {

std::unique_ptr<Link> open_proxy_link(const Port& port, const Settings& settings);

} // namespace ibx::proxy
