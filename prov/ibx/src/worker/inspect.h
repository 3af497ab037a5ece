#pragma once

#include "worker/endpoint.h"

// What an endpoint is doing, as text for people.
namespace ibx {

Statistics gather_statistics(const Endpoint& endpoint);

// Its connections, queues, posted receives and unexpected messages.
std::string dump(const Endpoint& endpoint);

} // namespace ibx
