#include "ofi/auth_keys.h"

#include <cstring>

#include "ofi/object.h"

namespace ibx::ofi {

AuthKey read_auth_key(uint32_t api_version, uint8_t* const& key, const size_t& size) {
    if (api_version < FI_VERSION(1, 5) || size == 0) return {};
    if (size > kMaxAuthKeySize)
        fail(FI_EINVAL, "an authorization key has at most ", kMaxAuthKeySize, " bytes");
    require(key, "auth_key_size is set and auth_key is null; give the key, or a size of 0");
    return AuthKey(std::as_bytes(std::span(key, size)));
}

AuthKey endpoint_auth_key(uint32_t api_version, const fi_ep_attr& attributes, const AuthKey& of_domain,
                          const Settings& settings) {
    if (const AuthKey own = read_auth_key(api_version, attributes.auth_key, attributes.auth_key_size))
        return own;
    return of_domain ? of_domain : AuthKey(std::as_bytes(std::span(settings.job_key)));
}

void copy_auth_key(uint8_t*& key, size_t& size, const uint8_t* hinted_key, size_t hinted_size) {
    size = hinted_size;
    if (!hinted_key || size == 0) return;
    key = static_cast<uint8_t*>(checked(std::malloc(size), "allocating an authorization key"));
    std::memcpy(key, hinted_key, size);
}

} // namespace ibx::ofi
