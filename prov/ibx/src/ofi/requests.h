#pragma once

#include "link/link.h"
#include "ofi/fabric.h"

// Connection requests between FI_CONNREQ and the application's answer. A handle is only ever looked up,
// so a stale one is an error and no crash. It stays good after its passive endpoint has closed.
namespace ibx::ofi {

fid* keep_request(const Fabric& fabric, std::unique_ptr<Request> request);

// Null if the handle is not that of an open request.
std::unique_ptr<Request> take_request(const fid* handle);

void refuse_requests_of(const Fabric& fabric);

} // namespace ibx::ofi
