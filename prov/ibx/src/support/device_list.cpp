#include "support/device_list.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

#include "support/failure.h"

namespace ibx {
namespace {

// "192.0.2.1", "2001:db8::1", "[2001:db8::1]" or "fe80::1%ib0".
std::optional<Address> parse_ip(std::string_view text) {
    if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
    const std::string host(text.substr(0, text.find('%')));
    for (const sa_family_t family : {AF_INET, AF_INET6}) {
        Address::Ip ip{};
        if (inet_pton(family, host.c_str(), ip.data()) == 1) return Address(family, ip, 0);
    }
    return std::nullopt;
}

// Nothing if it is a name.
std::optional<Subnet> parse_subnet(std::string_view text) {
    const size_t slash = text.find('/');
    const std::optional<Address> address = parse_ip(text.substr(0, slash));
    if (!address && text.find_first_not_of("0123456789./") != text.npos) return std::nullopt;
    const unsigned most = address && address->family() == AF_INET ? 32 : 128;
    if (address && slash == text.npos) return Subnet(*address, most);

    const std::string_view digits = text.substr(slash + 1);
    unsigned length = 0;
    const auto [rest, error] = std::from_chars(digits.begin(), digits.end(), length);
    if (!address || error != std::errc{} || rest != digits.end() || length > most) {
        fail(FI_EINVAL, "expected a subnet such as 10.0.0.0/8 or 2001:db8::/32, not ", quote(text));
    }
    return Subnet(*address, length);
}

} // namespace

// The rdma tool writes a port as mlx5_0/1.
bool DevicePattern::names_port(std::string_view device, unsigned number) const {
    return equal_ignoring_case(text, device) || equal_ignoring_case(text, concat(device, ":", number)) ||
           equal_ignoring_case(text, concat(device, "/", number));
}

bool DevicePattern::names_address(const Address& address, std::string_view interface) const {
    return subnet ? subnet->contains(address) : equal_ignoring_case(text, interface);
}

DeviceList parse_device_list(std::string_view text) {
    constexpr std::string_view kSeparators = ",; \t\r\n^";
    const size_t exclusions = text.find('^');
    DeviceList list;
    for (size_t end = 0, start; (start = text.find_first_not_of(kSeparators, end)) != text.npos;) {
        end = std::min(text.find_first_of(kSeparators, start), text.size());
        const std::string_view item = text.substr(start, end - start);
        const bool excludes = start > exclusions;
        if (!excludes && (equal_ignoring_case(item, "all") || equal_ignoring_case(item, "auto"))) continue;
        list.push_back({std::string(item), parse_subnet(item), excludes});
    }
    if (exclusions != text.npos && (list.empty() || !list.back().excludes)) {
        fail(FI_EINVAL, "expected a device, a port, an interface or a subnet after the ^");
    }
    return list;
}

} // namespace ibx
