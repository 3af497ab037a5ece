#include "ofi/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "link/ports.h"
#include "ofi/object.h"

namespace ibx::ofi {
namespace {

constexpr uint32_t kSockaddrIp = 17; // FI_SOCKADDR_IP, which only later headers have

// "[GID]:P_Key:port space:scope:port", of which only the first and the last count.
std::vector<Address> resolve_gid(std::string_view text) {
    const size_t end = text.find(']');
    if (!text.starts_with('[') || end == text.npos || std::ranges::count(text.substr(end), ':') != 4)
        return {};
    const std::string gid(text.substr(1, end - 1));
    const std::string_view digits = text.substr(text.rfind(':') + 1);
    Address::Ip bytes{};
    uint16_t port = 0;
    const auto [rest, error] = std::from_chars(digits.begin(), digits.end(), port);
    if (error != std::errc{} || rest != digits.end() || inet_pton(AF_INET6, gid.c_str(), bytes.data()) != 1)
        return {};
    return {Address(AF_IB, bytes, port)};
}

// Splits "fi_sockaddr_in6://[::1]:7" into its host and port.
std::vector<Address> resolve_string(std::string_view text, sa_family_t family) {
    const std::string_view format = text.substr(0, text.find("://"));
    text.remove_prefix(format.size() + 3);
    if (format == "fi_sockaddr_ib" && (family == AF_IB || family == AF_UNSPEC)) return resolve_gid(text);
    if (family == AF_IB) return {};
    if (format == "fi_sockaddr_in" && family != AF_INET6) {
        family = AF_INET;
    } else if (format == "fi_sockaddr_in6" && family != AF_INET) {
        family = AF_INET6;
    } else if (format != "fi_sockaddr" && format != "fi_sockaddr_ip") {
        return {};
    }
    if (text.ends_with('/')) text.remove_suffix(1);
    if (text.find_first_of("/?") != text.npos) return {}; // ibx knows no further field or key
    const bool bracketed = text.starts_with('[');
    const size_t host_end = std::min(text.find(bracketed ? ']' : ':'), text.size());
    const std::string host(text.substr(bracketed, host_end - bracketed));
    const size_t colon = text.find(':', host_end);
    const std::string service(colon == text.npos ? "0" : text.substr(colon + 1));
    return resolve(host.empty() ? nullptr : host.c_str(), service.c_str(), family, true);
}

} // namespace

sa_family_t family_of_format(uint32_t format) {
    if (format == FI_SOCKADDR_IN) return AF_INET;
    if (format == FI_SOCKADDR_IN6) return AF_INET6;
    if (format == FI_SOCKADDR_IB) return AF_IB;
    if (format == FI_FORMAT_UNSPEC || format == FI_SOCKADDR || format == kSockaddrIp) return AF_UNSPEC;

    fail(FI_ENODATA, "cannot meet the hint addr_format; ibx has IPv4, IPv6 and InfiniBand socket addresses");
}

uint32_t format_of_family(sa_family_t family) {
    return family == AF_INET ? FI_SOCKADDR_IN : family == AF_IB ? FI_SOCKADDR_IB : FI_SOCKADDR_IN6;
}

bool format_needs_ip(uint32_t format) { return format == kSockaddrIp; }

std::vector<Address> resolve(const char* node, const char* service, sa_family_t family, bool numeric) {
    if (node && std::string_view(node).starts_with("fi_sockaddr") && std::strstr(node, "://")) {
        return service ? std::vector<Address>() : resolve_string(node, family);
    }
    if (service && std::strtoul(service, nullptr, 10) > UINT16_MAX) return {}; // getaddrinfo would wrap it
    const addrinfo wanted{.ai_flags = AI_PASSIVE | (numeric ? AI_NUMERICHOST : 0),
                          .ai_family = family,
                          .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(node, service ? service : "0", &wanted, &found) != 0) return {};
    const Handle<addrinfo, freeaddrinfo> owned(found);

    std::vector<Address> addresses;
    for (; found; found = found->ai_next) {
        if (const auto address = Address::from(found->ai_addr, found->ai_addrlen))
            addresses.push_back(*address);
    }
    std::stable_partition(addresses.begin(), addresses.end(),
                          [](const Address& a) { return a.family() == AF_INET; });
    return addresses;
}

std::string address_string(const Address& address) {
    if (address.family() == AF_IB) {
        return concat("fi_sockaddr_ib://[", address.host(), "]:", hex(address.locator().pkey),
                      ":0x106:0x0:", address.port());
    }
    return concat(address.family() == AF_INET ? "fi_sockaddr_in://" : "fi_sockaddr_in6://", address);
}

Address source_address(const fi_info& info, const Port& port) {
    const sa_family_t family = family_of_format(info.addr_format);
    const auto address =
        info.src_addr ? Address::from(info.src_addr, info.src_addrlen) : default_address(port, family);
    require(address && (family == AF_UNSPEC || address->family() == family),
            "the fi_info has no source address of its addr_format; use one from fi_getinfo");
    return *address;
}

Address check_source(const Port& port, const Address& address, const Settings& settings) {
    const FdSet unwatched;
    const auto bind = [&](const Address& to) { return Listeners(port, to, settings, unwatched).address(); };
    // A port that was picked is bound a second time, because only a listener that was given its port waits,
    // as it closes, until the port is free again.
    return bind(address.port() == 0 ? bind(address) : address);
}

int copy_name_out(const Address& address, void* to, size_t* size) {
    const SocketName name = address.name();
    return copy_out(&name, address.size(), to, size);
}

void set_address(void*& field, size_t& size, const Address& address) {
    void* copy = checked(std::malloc(address.size()), "allocating an address");
    const SocketName name = address.name();
    std::free(std::exchange(field, std::memcpy(copy, &name, address.size())));
    size = address.size();
}

} // namespace ibx::ofi
