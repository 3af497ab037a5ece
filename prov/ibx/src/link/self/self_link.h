#pragma once

#include "link/device.h"

// The link that carries an endpoint's traffic to itself, by memcpy. Each connection is its own far end: what
// it commits comes back from the next poll.
namespace ibx {

Device open_self_device();

} // namespace ibx
