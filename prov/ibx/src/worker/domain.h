#pragma once

#include <mutex>

#include "link/drivers.h"
#include "memory/regions.h"
#include "protocol/atomic_ops.h"
#include "support/threads/fork.h"

namespace ibx {

class Worker;

// What all workers of one libfabric domain share: its settings, its devices and its memory regions. A domain
// makes no progress and holds no operation.
struct Domain {
    // Throws Failure. The first port is the one that the domain's endpoints are named after.
    Domain(std::vector<Port> its_ports, Settings its_settings, const KeyMode& keys)
        : ports(std::move(its_ports)),
          settings(std::move(its_settings)),
          regions(keys, settings.learned_key_bytes) {
        for (const Device& device : devices) {
            if (device.cache) regions.add_device(*device.cache);
            if (device.gpu_direct) regions.add_gpu_direct(*device.gpu_direct);
        }
        prepare_for_atomics();
    }

    const Port& port() const { return ports.front(); }

    const std::vector<Port> ports;
    const Settings settings;
    const std::vector<Device> devices = open_devices(ports, settings);
    Regions regions; // change them only inside with_workers_stopped()

    std::mutex control; // guards `workers`, and is taken before any of their locks
    List<Worker> workers;
    uint32_t workers_opened = 0;
    ForkMark fork_mark; // in a child, a thread that is gone may hold `control`
};

} // namespace ibx
