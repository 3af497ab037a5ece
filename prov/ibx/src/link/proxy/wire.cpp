#include "link/proxy/wire.h"

#include "support/failure.h"

namespace ibx::proxy {

void malformed(const char* what) { fail(EPROTO, "proxy protocol violation: ", what); }

Order Order::parse(Bytes packet) {
    struct Opening {
        std::array<char, 4> magic;
        uint16_t version;
    };
    const auto opening = read_prefix<Opening>(packet);
    if (opening.magic != kMagic) malformed("this is not an order for ibx_proxyd");
    if (opening.version != kVersion) {
        fail(EPROTO, "the client has version ", opening.version,
             " of the proxy protocol and ibx_proxyd version ", kVersion,
             "; install the same release of ibx for both");
    }

    const auto order = read_exactly<Order>(packet);
    if (order.kind < Kind::ports || order.kind > Kind::unlisten) malformed("an order is unknown");
    if (!order.device.sound() || !order.greeting.sound()) malformed("an order's field is too long");
    const bool needs_local = order.kind == Kind::listen || order.kind == Kind::connect;
    if ((needs_local && !decode(order.local).valid()) ||
        (order.kind == Kind::connect && !decode(order.remote).valid())) {
        malformed("an order lacks an address");
    }
    const bool opens = order.kind == Kind::connect || order.kind == Kind::accept;
    if (opens && order.greeting.size == 0) malformed("an order lacks a greeting");
    return order;
}

Record Record::parse_request(Bytes entry, size_t max_frame) {
    const auto record = read_prefix<Record>(entry);
    if (record.length != entry.size() - sizeof record)
        malformed("a request's length is not that of its entry");
    if (record.type != Type::frame && record.type != Type::flush) malformed("a request is unknown");
    if (record.type == Type::frame ? record.length == 0 || record.length > max_frame : record.length != 0) {
        malformed("a request has an impossible length");
    }
    return record;
}

PortRecord PortRecord::of(const Port& port) {
    PortRecord record{.bits_per_second = port.bits_per_second,
                      .mtu = static_cast<uint32_t>(port.mtu),
                      .number = static_cast<uint8_t>(port.number),
                      .up = port.up,
                      .prefix_length = static_cast<uint8_t>(port.prefix_length),
                      .address_count = static_cast<uint8_t>(std::min(port.addresses.size(), kMostAddresses)),
                      .device = DeviceName(port.device),
                      .transport = TransportName(port.transport),
                      .interface = InterfaceName(port.interface)};
    std::transform(port.addresses.begin(), port.addresses.begin() + record.address_count, record.addresses,
                   shm::encode);
    return record;
}

Port PortRecord::port() const {
    Port result{.device = device.text(),
                .number = number,
                .transport = transport.text(),
                .interface = interface.text(),
                .prefix_length = prefix_length,
                .up = up != 0,
                .mtu = mtu,
                .bits_per_second = bits_per_second};
    for (const shm::WireAddress& address :
         std::span(addresses, std::min<size_t>(address_count, kMostAddresses))) {
        result.addresses.push_back(decode(address));
    }
    return result;
}

} // namespace ibx::proxy
