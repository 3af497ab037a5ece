#pragma once

#include <rdma/fabric.h>

#include "support/auth_key.h"
#include "support/settings.h"

// The authorization keys that the application gives. Before libfabric 1.5 its structs lack those fields,
// so they are passed by reference, and not read. All of it throws Failure.
namespace ibx::ofi {

AuthKey read_auth_key(uint32_t api_version, uint8_t* const& key, const size_t& size);

// That of the endpoint's attributes, or else `of_domain`, or else FI_IBX_JOB_KEY.
AuthKey endpoint_auth_key(uint32_t api_version, const fi_ep_attr& attributes, const AuthKey& of_domain,
                          const Settings& settings);

// For an fi_info, which libfabric frees. Hints may ask for a size and leave the key for later.
void copy_auth_key(uint8_t*& key, size_t& size, const uint8_t* hinted_key, size_t hinted_size);

} // namespace ibx::ofi
