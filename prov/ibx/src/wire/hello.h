#pragma once

#include <vector>

#include "support/auth_key.h"
#include "wire/format.h"
#include "wire/limits.h"

// The hello, which is the greeting (the private data) of a connect, an accept or a reject. It names its
// sender and proves that it knows the key and the token.
namespace ibx {

// What the two sides of one handshake prove to each other. The secrets themselves are never sent.
struct Credentials {
    AuthKey key;
    Token token = Token::none; // of the endpoint that is called
    uint64_t request = 0;      // Hello::id() of the request
    uint64_t challenge = 0;    // the called endpoint's, if it has given one

    bool has_secret() const { return key || token != Token::none; }
};

struct Hello {
    enum class Kind : uint8_t {
        request,
        welcome,
        refused,   // by the application, or because the request cannot be read
        crossing,  // both sides dialled at once, and this side's request wins
        duplicate, // the two are connected already
        unauthorized,
        challenge,
        no_token, // the request proves a token, and the port is public and has another or none
    };

    Kind kind = Kind::request;
    bool connected_endpoint = false; // FI_EP_MSG
    bool one_sided = false;          // RMA with this side's provider keys may bypass its software
    bool announces_intake = false;   // no request may go to it before an intake frame allows that

    uint64_t incarnation = 0;    // tells a restarted endpoint from its predecessor
    uint32_t serial = 0;         // tells a late request from a new one
    Address name;                // FI_EP_RDM only, and without its token
    uint8_t called_context = 0;  // of a request, for a scalable endpoint
    std::vector<std::byte> data; // FI_EP_MSG only; at most connection_data_limit()
    uint64_t challenge = 0;      // of Kind::challenge

    // What decode() found that its sender claims to prove.
    bool proves_key = false;
    bool proves_token = false;
    bool meets_challenge = false;

    // Of a request: a number that no other has.
    uint64_t id() const { return incarnation + serial; }

    std::vector<std::byte> encode(const Credentials& credentials = {}) const;
    // Throws Failure. Nothing in it is proven yet.
    static Hello decode(Bytes greeting);
    // Whether the greeting that this was decoded from proves the credentials.
    bool verify(Bytes greeting, const Credentials& credentials) const;

private:
    bool is_proven() const { return kind != Kind::refused && kind < Kind::unauthorized; }
};

// A greeting that asks only whether the process runs, and is refused at once if it does.
constexpr std::byte kPing[] = {std::byte{wire::kVersion}};

// The proof of an authorization key takes some of the room.
size_t connection_data_limit(const AuthKey& key);

constexpr char kOtherEndpointType[] =
    "one side is FI_EP_MSG and the other FI_EP_RDM; use the same type on both";

} // namespace ibx
