#pragma once

#include <optional>

#include "support/rationed_log.h"
#include "wire/hello.h"

namespace ibx {

// A connection request that has proved its right to connect.
struct Caller {
    std::unique_ptr<Request> request;
    Hello hello;
    Credentials credentials; // for the answer
};

// Decides who may connect to a listening endpoint, before anything is made for them.
class Gate {
public:
    Gate(bool connected_endpoint, const AuthKey& key) : connected_endpoint_(connected_endpoint), key_(key) {}

    const AuthKey& key() const { return key_; }

    // The token in the endpoint's name. Where the application chose the port, it need not be presented.
    void set_token(Token token, bool demanded) {
        token_ = token;
        demands_token_ = demanded;
    }
    void copy_token(const Gate& other) { set_token(other.token_, other.demands_token_); }
    Token demanded_token() const { return demands_token_ ? token_ : Token::none; }

    // Checks the request's hello. Gives nothing if it has rejected the request, or answered with a challenge.
    std::optional<Caller> screen(std::unique_ptr<Request> request);

    RationedLog log; // rate-limited, because any remote process can cause these lines

private:
    void reject(Request& request, Hello::Kind kind) const;

    const bool connected_endpoint_;
    const AuthKey key_;
    Token token_ = Token::none;
    bool demands_token_ = false;
    const uint64_t challenge_ = random_bits() | 1;
};

} // namespace ibx
