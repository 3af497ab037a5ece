#include "worker/domain.h"

#include "protocol/atomic_ops.h"

namespace ibx {
namespace {

std::vector<RegistrationCache*> caches_of(std::span<const std::unique_ptr<Device>> devices) {
    std::vector<RegistrationCache*> caches;
    for (const auto& device : devices) {
        if (device->cache()) caches.push_back(device->cache());
    }
    return caches;
}

} // namespace

Domain::Domain(std::vector<Port> its_ports, Settings its_settings, const KeyMode& keys)
    : ports(std::move(its_ports)),
      settings(std::move(its_settings)),
      devices(open_devices(ports, settings)),
      regions(keys, caches_of(devices)) {
    prepare_for_atomics();
}

} // namespace ibx
