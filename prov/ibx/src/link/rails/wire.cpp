#include "link/rails/wire.h"

namespace ibx::rails {
namespace {

size_t ip_size(sa_family_t family) { return family == AF_INET ? sizeof(in_addr) : sizeof(in6_addr); }

} // namespace

void PortList::encode(std::vector<std::byte>& to) const {
    const auto put = [&](Bytes bytes) {
        for (const std::byte each : bytes) to.push_back(each);
    };
    to.push_back(std::byte(in_use));
    for (const PortInfo& port : ports) {
        put(bytes_of(port.transport));
        put(bytes_of(port.gigabits));
        put(bytes_of(port.address.ip()).first(ip_size(port.address.family())));
    }
}

std::optional<PortList> PortList::decode(Bytes bytes, sa_family_t family) {
    constexpr size_t kBeforeIp = sizeof(Transport) + sizeof PortInfo::gigabits;
    const size_t entry = kBeforeIp + ip_size(family);
    if (bytes.empty() || (bytes.size() - 1) % entry != 0) return std::nullopt;
    PortList list{.in_use = size_t(bytes[0])};
    for (bytes = bytes.subspan(1); !bytes.empty(); bytes = bytes.subspan(entry)) {
        Address::Ip ip{};
        std::memcpy(ip.data(), &bytes[kBeforeIp], ip_size(family));
        const PortInfo port{
            {family, ip, 0}, read_as<uint16_t>(bytes.subspan(1, 2)).value_or(0), Transport(bytes[0])};
        if (port.transport > Transport::iwarp || port.gigabits == 0) return std::nullopt;
        list.ports.push_back(port);
    }
    if (list.in_use >= list.ports.size() || list.ports.size() > most(family)) return std::nullopt;
    return list;
}

uint64_t Join::prove(const Ticket& ticket, const Address& caller, const Address& called,
                     bool as_answer) const {
    struct {
        Join join;
        Address::Ip caller, called;
    } message{*this, caller.ip(), called.ip()};
    message.join.proof = as_answer;
    return siphash(ticket.secret, bytes_of(message));
}

} // namespace ibx::rails
