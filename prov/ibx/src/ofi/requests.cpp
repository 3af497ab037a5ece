#include "ofi/requests.h"

#include <map>

namespace ibx::ofi {
namespace {

struct OpenRequest {
    fid handle;
    const Fabric* fabric;
    Caller caller;
    Backlog backlog;
};

struct OpenRequests {
    std::mutex mutex;
    std::map<RequestId, OpenRequest> by_id;
    std::map<const fid*, RequestId> ids;
    uint64_t made = 0;
};

int close_request(fid* handle) {
    return guarded([&] { return take_request(handle) ? 0 : -FI_EINVAL; });
}

fi_ops request_ops = fid_ops(close_request);

} // namespace

fid* keep_request(const Fabric& fabric, Caller caller, Backlog backlog) {
    auto& [mutex, by_id, ids, made] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    const RequestId id{++made};
    OpenRequest request{
        {FI_CLASS_CONNREQ, nullptr, &request_ops}, &fabric, std::move(caller), std::move(backlog)};
    fid* handle = &by_id.emplace(id, std::move(request)).first->second.handle;
    try {
        ids.emplace(handle, id);
    } catch (...) {
        by_id.erase(id);
        throw;
    }
    return handle;
}

RequestId find_request(const fid* handle) {
    OpenRequests& open = per_process<OpenRequests>();
    const std::lock_guard lock(open.mutex);
    const auto found = open.ids.find(handle);
    return found == open.ids.end() ? RequestId::none : found->second;
}

std::optional<Caller> take_request(RequestId id) {
    OpenRequests& open = per_process<OpenRequests>();
    const std::lock_guard lock(open.mutex);
    const auto node = open.by_id.extract(id);
    if (!node) return std::nullopt;
    open.ids.erase(&node.mapped().handle);
    return std::move(node.mapped().caller);
}

void refuse_requests_of(const Fabric& fabric) {
    OpenRequests& open = per_process<OpenRequests>();
    const std::lock_guard lock(open.mutex);
    std::erase_if(open.by_id, [&](const auto& entry) {
        return entry.second.fabric == &fabric && open.ids.erase(&entry.second.handle) > 0;
    });
}

} // namespace ibx::ofi
