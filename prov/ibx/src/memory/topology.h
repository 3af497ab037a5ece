#pragma once

#include <cstdint>
#include <optional>
#include <string>

// Where adapters lie in the machine. hwloc is loaded at the first call that needs it, and a machine
// that it cannot describe has no preferences.
namespace ibx {

struct PciAddress {
    uint16_t domain;
    uint8_t bus, device, function;

    bool operator==(const PciAddress&) const = default;
    std::string text() const; // "0000:21:00.0"
};

struct Locality {
    std::optional<unsigned> node; // empty if no node is nearer than the others
    std::optional<PciAddress> pci;
};

// A software adapter lies where its network interface does.
Locality locate_adapter(const std::string& device, const std::string& interface);

// Smaller is nearer. An adapter with no node comes after the caller's node and before the others.
unsigned distance_from_caller(const Locality& adapter);

// Moves the calling thread to the adapter's CPUs, if it may run on any of them.
void run_near(const Locality& adapter) noexcept;

} // namespace ibx
