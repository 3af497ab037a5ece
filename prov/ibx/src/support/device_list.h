#pragma once

#include <vector>

#include "support/net/subnet.h"

// The value of FI_IBX_DEVICES.
namespace ibx {

// A device, a port, an interface or a subnet.
struct DevicePattern {
    bool names_port(std::string_view device, unsigned number) const;
    bool names_address(const Address& address, std::string_view interface) const;

    std::string text;
    std::optional<Subnet> subnet; // a bare address is a subnet of one
    bool excludes = false;
};

using DeviceList = std::vector<DevicePattern>; // empty for all

// Commas, semicolons or blanks part the items. A ^ makes all that follow it exclusions, as in FI_PROVIDER.
// Throws a Failure that says what it expected.
DeviceList parse_device_list(std::string_view text);

} // namespace ibx
