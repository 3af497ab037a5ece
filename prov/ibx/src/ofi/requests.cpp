#include "ofi/requests.h"

#include <list>
#include <mutex>

namespace ibx::ofi {
namespace {

struct OpenRequest {
    fid handle;
    const Fabric* fabric;
    std::unique_ptr<Request> request;
};

struct OpenRequests {
    std::mutex mutex;
    std::list<OpenRequest> all;
};

int close_request(fid* handle) { return take_request(handle) ? 0 : -FI_EINVAL; }

fi_ops request_ops = fid_ops(close_request);

} // namespace

fid* keep_request(const Fabric& fabric, std::unique_ptr<Request> request) {
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    all.push_back({{FI_CLASS_CONNREQ, nullptr, &request_ops}, &fabric, std::move(request)});
    return &all.back().handle;
}

std::unique_ptr<Request> take_request(const fid* handle) {
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    for (auto open = all.begin(); open != all.end(); ++open) {
        if (&open->handle != handle) continue;
        std::unique_ptr<Request> request = std::move(open->request);
        all.erase(open);
        return request;
    }
    return nullptr;
}

void refuse_requests_of(const Fabric& fabric) {
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    all.remove_if([&](const OpenRequest& open) { return open.fabric == &fabric; });
}

} // namespace ibx::ofi
