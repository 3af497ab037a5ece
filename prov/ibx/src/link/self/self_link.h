#pragma once

#include "link/device.h"

namespace ibx {

// Carries an endpoint's traffic to itself. Each connection is its own far end.
std::unique_ptr<Device> open_self_device();

} // namespace ibx
