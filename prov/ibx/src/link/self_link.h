#pragma once

#include "link/link.h"

namespace ibx {

// Carries an endpoint's traffic to itself. Each connection is its own far end.
std::unique_ptr<Link> open_self_link();

} // namespace ibx
