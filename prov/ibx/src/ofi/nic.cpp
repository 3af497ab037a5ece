#include "ofi/nic.h"

#include <cstdio>
#include <cstring>

#include "ofi/object.h"
#include "support/handles.h"

namespace ibx::ofi {
namespace {

// libfabric's utility providers clone the struct with calloc but keep these ops, so all of it is malloc'd.
void destroy(fid_nic* nic) {
    if (const fi_device_attr* device = nic->device_attr) {
        for (char* text : {device->name, device->device_id, device->device_version, device->vendor_id,
                           device->driver, device->firmware}) {
            std::free(text);
        }
    }
    if (nic->link_attr) {
        std::free(nic->link_attr->address);
        std::free(nic->link_attr->network_type);
    }
    std::free(nic->device_attr);
    std::free(nic->bus_attr);
    std::free(nic->link_attr);
    std::free(nic);
}

template <typename T>
T* allocate() {
    return static_cast<T*>(checked(std::calloc(1, sizeof(T)), "allocating a fid_nic"));
}

fid_nic* build(const fi_device_attr& device, const fi_bus_attr& bus, const fi_link_attr& link);

int control_nic(fid* handle, int command, void* argument) {
    if (command != FI_DUP) return -FI_ENOSYS;
    const auto& nic = *reinterpret_cast<fid_nic*>(handle);
    // fi_dupinfo passes a copy of the original's pointer, and frees whatever is there if this fails.
    fid_nic*& copy = *static_cast<fid_nic**>(argument) = nullptr;
    return guarded([&] { copy = build(*nic.device_attr, *nic.bus_attr, *nic.link_attr); });
}

// libfabric appends this to the text of an fi_info.
int print(const fid* handle, char* text, size_t size) {
    const auto& nic = *reinterpret_cast<const fid_nic*>(handle);
    return guarded([&] {
        const fi_pci_attr& pci = nic.bus_attr->attr.pci;
        const std::string bus =
            nic.bus_attr->bus_type == FI_BUS_PCI
                ? PciAddress{pci.domain_id, pci.bus_id, pci.device_id, pci.function_id}.text()
                : "none";
        const size_t used = strnlen(text, size);
        std::snprintf(
            text + used, size - used,
            "    nic:\n        name: %s\n        pci: %s\n        network_type: %s\n        address: %s\n"
            "        mtu: %zu\n        speed: %zu\n",
            nic.device_attr->name, bus.c_str(), nic.link_attr->network_type, nic.link_attr->address,
            nic.link_attr->mtu, nic.link_attr->speed);
    });
}

int close_nic(fid* handle) {
    destroy(reinterpret_cast<fid_nic*>(handle));
    return 0;
}

fi_ops nic_ops{sizeof(fi_ops), close_nic, kUnsupported, control_nic, kUnsupported, print, kUnsupported};

fid_nic* build(const fi_device_attr& device, const fi_bus_attr& bus, const fi_link_attr& link) {
    const auto copy = [](const char* text) { return text ? copy_string(text) : nullptr; };
    Handle<fid_nic, destroy> nic(allocate<fid_nic>());
    nic->fid = {FI_CLASS_NIC, nullptr, &nic_ops};
    nic->device_attr = allocate<fi_device_attr>();
    for (const auto field : {&fi_device_attr::name, &fi_device_attr::device_id, &fi_device_attr::vendor_id,
                             &fi_device_attr::firmware}) {
        nic->device_attr->*field = copy(device.*field);
    }
    *(nic->bus_attr = allocate<fi_bus_attr>()) = bus;
    *(nic->link_attr = allocate<fi_link_attr>()) = {
        .mtu = link.mtu, .speed = link.speed, .state = link.state};
    nic->link_attr->address = copy(link.address);
    nic->link_attr->network_type = copy(link.network_type);
    return nic.release();
}

} // namespace

char* copy_string(const std::string& text) { return checked(strdup(text.c_str()), "allocating a name"); }

fid_nic* describe_nic(const Port& port, const Locality& locality) {
    Port text = port; // the C structs want writable strings
    std::string device_id = hex(port.device_id), vendor_id = hex(port.vendor_id),
                address = port.addresses.front().host();
    fi_bus_attr bus{.bus_type = FI_BUS_UNKNOWN};
    if (const auto& pci = locality.pci)
        bus = {FI_BUS_PCI, {{pci->domain, pci->bus, pci->device, pci->function}}};
    return build({.name = text.device.data(),
                  .device_id = device_id.data(),
                  .vendor_id = vendor_id.data(),
                  .firmware = text.firmware.data()},
                 bus,
                 {address.data(), port.mtu, port.bits_per_second, port.up ? FI_LINK_UP : FI_LINK_DOWN,
                  text.transport.data()});
}

} // namespace ibx::ofi
