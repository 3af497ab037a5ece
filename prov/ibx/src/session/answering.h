#pragma once

#include "worker/worker.h"

// An FI_EP_RDM endpoint's side of connections that its peers make.
namespace ibx {

// Answers whatever the endpoint's listeners have.
void answer_requests(Endpoint& endpoint) noexcept;

} // namespace ibx
