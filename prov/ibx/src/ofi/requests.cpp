#include "ofi/requests.h"

#include <list>
#include <mutex>

namespace ibx::ofi {
namespace {

struct OpenRequest {
    fid handle;
    RequestId id;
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
    static std::atomic<uint64_t> made;
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    all.push_back(
        {{FI_CLASS_CONNREQ, nullptr, &request_ops}, RequestId(++made), &fabric, std::move(request)});
    return &all.back().handle;
}

RequestId find_request(const fid* handle) {
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    for (const OpenRequest& open : all) {
        if (&open.handle == handle) return open.id;
    }
    return RequestId::none;
}

std::unique_ptr<Request> take_request(RequestId id) {
    auto& [mutex, all] = per_process<OpenRequests>();
    const std::lock_guard lock(mutex);
    for (auto open = all.begin(); open != all.end(); ++open) {
        if (open->id != id) continue;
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
