#pragma once

#include "support/siphash.h"

namespace ibx {

constexpr size_t kMaxAuthKeySize = 4096;

// The digest of an authorization key, or none. Like a token, it has no text form.
class AuthKey {
public:
    AuthKey() = default;
    // An empty key is none.
    explicit AuthKey(std::span<const std::byte> key) {
        if (!key.empty()) digest_ = {siphash({0, 1}, key), siphash({0, 2}, key)};
    }

    explicit operator bool() const { return (digest_[0] | digest_[1]) != 0; }
    bool admits(const AuthKey& other) const { return !*this || *this == other; }
    bool operator==(const AuthKey&) const = default;
    const SipKey& digest() const { return digest_; }

private:
    SipKey digest_{};
};

} // namespace ibx
