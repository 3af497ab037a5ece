#include "link/datagram/paths.h"

#include <cstring>

#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx::datagram {
namespace {

// On RoCE the kernel looks the neighbour up. Drivers agree on no number for an adapter that is full.
bool is_unreachable(int error) {
    return error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH || error == ENXIO;
}

} // namespace

Paths::~Paths() {
    delete_all(used_);
    delete_all(unused_);
}

Path& Paths::acquire(ibv_ah_attr attributes) {
    const ibv_global_route route = attributes.is_global ? attributes.grh : ibv_global_route{};
    const Path::Key key{std::to_array(route.dgid.raw), attributes.dlid, attributes.sl, route.sgid_index,
                        route.traffic_class};
    auto known = shared_.find(key);
    if (known == shared_.end()) {
        const Uncancellable uncancellable;
        auto path = std::make_unique<Path>();
        path->key = key;
        path->handle.reset(ibv_create_ah(pd_, &attributes));
        if (!path->handle)
            fail(is_unreachable(errno) ? FI_EHOSTUNREACH : FI_EAGAIN,
                 "creating an address handle: ", std::strerror(errno));
        known = shared_.emplace(key, path.get()).first;
        used_.push_back(*path.release());
    }
    ++known->second->users;
    return *known->second;
}

void Paths::release(Path& path, uint64_t last_wr) noexcept {
    if (--path.users > 0) return;
    distrust(path);
    path.last_wr = last_wr;
    unused_.move_to_back(path);
}

void Paths::destroy_unused(uint64_t completed_wr) noexcept {
    for (const Path& path : unused_) {
        if (path.last_wr > completed_wr) return;
        const Uncancellable uncancellable;
        delete &path;
    }
}

void Paths::distrust(const Path& path) noexcept {
    const auto known = shared_.find(path.key);
    if (known != shared_.end() && known->second == &path) shared_.erase(known);
}

} // namespace ibx::datagram
