#include "ofi/error_data.h"

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdio>

namespace ibx::ofi {

// Before libfabric 1.5 an entry has no size field, so `size` must not even be read.
bool ErrorData::is_callers(uint32_t api_version, void* const& data, const size_t& size) const {
    return api_version >= FI_VERSION(1, 5) && size > 0 && data && data != own_buffer_.data();
}

size_t ErrorData::room_for(uint32_t api_version, void* const& data, const size_t& size) const {
    return is_callers(api_version, data, size) ? std::min(size, own_buffer_.size()) : own_buffer_.size();
}

void ErrorData::give(std::span<const std::byte> bytes, uint32_t api_version, void*& data, size_t& size) {
    const size_t given = std::min(bytes.size(), room_for(api_version, data, size));
    if (!is_callers(api_version, data, size)) data = given > 0 ? own_buffer_.data() : nullptr;
    std::copy_n(bytes.begin(), given, static_cast<std::byte*>(data));
    if (api_version >= FI_VERSION(1, 5)) size = given;
}

const char* error_text(int error, const char* reason, char* buffer, size_t size) {
    const char* text = reason && *reason ? reason : fi_strerror(error);
    if (!buffer || size == 0) return text;
    std::snprintf(buffer, size, "%s", text);
    return buffer;
}

} // namespace ibx::ofi
