#pragma once

#include <optional>

#include "link/verbs/cm/id.h"

// The datagrams of ibx's own connection manager. docs/without-ipoib.md describes them.
namespace ibx::verbs::udcm {

constexpr uint32_t kQkey = 0x1b0cd001;

enum class MessageType : uint8_t {
    request = 1,
    pending, // "I have your request or your reply, and my owner has not answered yet"
    reply,
    ready,
    reject,
    disconnect, // also withdraws a request or a reply
    disconnected
};

// What one side tells of its queue pair, in a request or a reply.
struct Offer {
    uint32_t qp_num = 0;
    uint32_t first_psn = 0;
    uint8_t mtu = 0; // an ibv_mtu
    uint8_t responder_resources = 0;
    uint8_t initiator_depth = 0;
    uint8_t rnr_retry_count = 0;
};

struct Message {
    static constexpr size_t kHeaderSize = 64;
    static constexpr size_t kMaxSize = kHeaderSize + Handshake::kMaxSize;

    // Nothing unless all of it is in order. It allocates nothing.
    static std::optional<Message> decode(Bytes bytes) noexcept;
    static bool is_of_other_version(Bytes bytes) noexcept;
    // `to` has room for kMaxSize bytes. Gives the length.
    size_t encode(std::byte* to) const noexcept;

    // The other side's message of the same exchange.
    Message answer(MessageType answer_type) const {
        return {answer_type, service, !from_caller, id, destination, source};
    }

    MessageType type;
    Service service;
    bool from_caller;
    uint64_t id; // of the exchange; the caller draws it at random
    Address source;
    Address destination;
    Offer offer;
    uint8_t type_of_service = 0;
    uint8_t reason = 0; // of a reject
    Handshake handshake;
};

} // namespace ibx::verbs::udcm
