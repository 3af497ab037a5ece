#pragma once

#include "ofi/fabric.h"
#include "session/setup/gate.h"

// Connection requests between FI_CONNREQ and the application's answer. A handle is only ever looked up,
// so a stale one gives an error instead of a crash. It stays good after its passive endpoint has closed.
namespace ibx::ofi {

// Each open request holds a copy of its passive endpoint's Backlog, whose use count thus counts them.
using Backlog = std::shared_ptr<const void>;

fid* keep_request(const Fabric& fabric, Caller caller, Backlog backlog);

// Tells a request from a later one that gets the same handle. `none` if the handle is not open.
enum class RequestId : uint64_t { none };
RequestId find_request(const fid* handle);

// Nothing if there is no such open request.
std::optional<Caller> take_request(RequestId id);
inline std::optional<Caller> take_request(const fid* handle) { return take_request(find_request(handle)); }

void refuse_requests_of(const Fabric& fabric);

} // namespace ibx::ofi
