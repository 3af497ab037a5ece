#pragma once

#include "protocol/limits.h"

namespace ibx {

// What rides on a connect, an accept or a reject.
struct Hello {
    // The verdict of an answer; a request has `welcome`.
    enum class Verdict : uint8_t { welcome, refused, crossing, duplicate };

    bool connected_endpoint = false; // FI_EP_MSG
    bool one_sided = false;          // this side needs no word of RMA that a provider key allows
    Verdict verdict = Verdict::welcome;

    // FI_EP_RDM only.
    Address name;
    uint64_t incarnation = 0; // tells a restarted endpoint from its predecessor
    uint32_t serial = 0;      // tells a late request from a new one

    // FI_EP_MSG only; at most kMaxConnectionData bytes.
    std::vector<std::byte> data;

    std::vector<std::byte> encode() const;
    static Hello decode(Bytes greeting); // throws Failure
};

constexpr char kOtherEndpointType[] =
    "one side is FI_EP_MSG and the other FI_EP_RDM; use the same type on both";

// Decodes the request's hello. If it is malformed or for the other type of endpoint, refuses the
// request, logs why and gives nothing.
std::optional<Hello> screen(Request& request, bool connected_endpoint);

} // namespace ibx
