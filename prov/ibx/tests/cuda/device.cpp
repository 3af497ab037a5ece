// What the devices say about themselves.
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "cuda/driver.h"

namespace ibx::cuda {

using namespace model;

namespace {

// IBX_SIM_CUDA_PCI lists addresses, with commas between them. The real driver writes capitals.
std::string pci_address_of(Device device) {
    const char* listed = std::getenv("IBX_SIM_CUDA_PCI");
    std::istringstream list(listed ? listed : "");
    std::string address;
    for (Device next = 0; std::getline(list, address, ','); ++next) {
        if (next == device) return address;
    }
    return "0000:" + std::to_string(device + 1) + "B:00.0";
}

Result give_text(char* place, int room, Device device, const std::string& text) {
    if (!place || room <= 0) return error::kInvalidValue;
    if (!is_device(device)) return error::kInvalidDevice;
    std::snprintf(place, room, "%s", text.c_str());
    return kSuccess;
}

} // namespace

Result cuDeviceGetCount(int* count) {
    return serve(__func__, [&] { return give(count, settings().devices); });
}

Result cuDeviceGet(Device* device, int ordinal) {
    return serve(__func__,
                 [&] { return is_device(ordinal) ? give(device, ordinal) : error::kInvalidDevice; });
}

Result cuDeviceGetName(char* name, int room, Device device) {
    return serve(__func__, [&] { return give_text(name, room, device, "Simulated GPU"); });
}

Result cuDeviceGetPCIBusId(char* address, int room, Device device) {
    return serve(__func__, [&] { return give_text(address, room, device, pci_address_of(device)); });
}

Result cuDeviceGetAttribute(int* answer, DeviceAttribute attribute, Device device) {
    return serve(__func__, [&] {
        if (!is_device(device)) return error::kInvalidDevice;
        switch (attribute) {
            case DeviceAttribute::rdma_supported:
                return give(answer, settings().rdma);
            case DeviceAttribute::rdma_flush_options:
                return give(answer, settings().host_can_flush ? kHostCanFlush : 0);
            case DeviceAttribute::rdma_writes_ordering:
                return give(answer, settings().writes_ordered ? kWritesOrderedForOwner : 0);
            case DeviceAttribute::dmabuf_supported:
                return give(answer, settings().dmabuf);
            default:
                return error::kInvalidValue;
        }
    });
}

// A device is not its own peer.
Result cuDeviceCanAccessPeer(int* can, Device device, Device peer) {
    return serve(__func__, [&] {
        if (!is_device(device) || !is_device(peer)) return error::kInvalidDevice;
        return give(can, device != peer && settings().peer_access);
    });
}

} // namespace ibx::cuda
