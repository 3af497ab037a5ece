#include "link/verbs/udcm/message.h"

namespace ibx::verbs::udcm {
namespace {

constexpr std::array kMagic{std::byte{'c'}, std::byte{'m'}};
constexpr uint8_t kVersion = 1;
constexpr uint8_t kFromCaller = 1;
constexpr uint8_t kForDatagrams = 2;
constexpr uint32_t kMost24Bits = 0xffffff;
constexpr uint8_t kMostRnrRetries = 7;

struct Header {
    std::array<std::byte, 2> magic;
    uint8_t version;
    MessageType type;
    uint8_t flags;
    uint8_t family;
    uint8_t type_of_service;
    uint8_t reason;
    uint64_t id;
    Address::Ip source;
    Address::Ip destination;
    uint16_t source_port;
    uint16_t destination_port;
    Offer offer;
};
static_assert(sizeof(Header) == Message::kHeaderSize && std::has_unique_object_representations_v<Header>);

bool is_usable(const Offer& offer) {
    return offer.qp_num <= kMost24Bits && offer.first_psn <= kMost24Bits && offer.mtu >= IBV_MTU_256 &&
           offer.mtu <= IBV_MTU_4096 && offer.rnr_retry_count <= kMostRnrRetries;
}

bool suits_its_type(const Header& header, size_t data_size) {
    using enum MessageType;
    const bool from_caller = header.flags & kFromCaller;
    switch (header.type) {
        case request:
            return from_caller && is_usable(header.offer);
        case reply:
            return !from_caller && is_usable(header.offer);
        case reject:
            return !from_caller;
        case ready:
            return from_caller && data_size == 0;
        case pending:
        case disconnect:
        case disconnected:
            return data_size == 0;
    }
    return false;
}

} // namespace

std::optional<Message> Message::decode(Bytes bytes) noexcept {
    if (bytes.size() < kHeaderSize || bytes.size() > kMaxSize) return std::nullopt;
    Header header;
    std::memcpy(&header, bytes.data(), sizeof header);
    const Bytes data = bytes.subspan(kHeaderSize);
    const sa_family_t family = family_of_code(header.family);
    if (header.magic != kMagic || header.version != kVersion || family == AF_UNSPEC ||
        header.flags > (kFromCaller | kForDatagrams) || !suits_its_type(header, data.size())) {
        return std::nullopt;
    }
    return Message{.type = header.type,
                   .service = header.flags & kForDatagrams ? Service::datagram : Service::connected,
                   .from_caller = bool(header.flags & kFromCaller),
                   .id = header.id,
                   .source = {family, header.source, header.source_port},
                   .destination = {family, header.destination, header.destination_port},
                   .offer = header.offer,
                   .type_of_service = header.type_of_service,
                   .reason = header.reason,
                   .handshake = Handshake(data)};
}

bool Message::is_of_other_version(Bytes bytes) noexcept {
    return bytes.size() > kMagic.size() && std::ranges::equal(bytes.first(kMagic.size()), kMagic) &&
           bytes[kMagic.size()] != std::byte{kVersion};
}

size_t Message::encode(std::byte* to) const noexcept {
    const Header header{.magic = kMagic,
                        .version = kVersion,
                        .type = type,
                        .flags = uint8_t((from_caller ? kFromCaller : 0) |
                                         (service == Service::datagram ? kForDatagrams : 0)),
                        .family = family_code(source.family()),
                        .type_of_service = type_of_service,
                        .reason = reason,
                        .id = id,
                        .source = source.ip(),
                        .destination = destination.ip(),
                        .source_port = source.port(),
                        .destination_port = destination.port(),
                        .offer = offer};
    std::memcpy(to, &header, sizeof header);
    std::copy_n(handshake.data(), handshake.size(), to + sizeof header);
    return sizeof header + handshake.size();
}

} // namespace ibx::verbs::udcm
