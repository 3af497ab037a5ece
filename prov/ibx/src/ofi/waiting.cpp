#include "ofi/waiting.h"

#include <algorithm>
#include <cstdio>

#include "ofi/object.h"

namespace ibx::ofi {

bool is_waitable(fi_wait_obj kind) {
    if (kind == FI_WAIT_NONE) return false;
    require(kind == FI_WAIT_UNSPEC || kind == FI_WAIT_FD || kind == FI_WAIT_YIELD,
            "that wait object is not supported; use FI_WAIT_FD or FI_WAIT_UNSPEC", FI_ENOSYS);
    return true;
}

int control_wait(int command, void* argument, int fd) {
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
    if (!argument) return -FI_EINVAL;
    if (command == FI_GETWAITOBJ) {
        *static_cast<fi_wait_obj*>(argument) = fd < 0 ? FI_WAIT_NONE : FI_WAIT_FD;
        return 0;
    }
    if (fd < 0) return -FI_ENODATA;
    *static_cast<int*>(argument) = fd;
    return 0;
}

// Before libfabric 1.5 an entry has no size field, so `size` must not even be read.
bool ErrorData::is_callers(uint32_t api_version, void* const& data, const size_t& size) const {
    return api_version >= FI_VERSION(1, 5) && size > 0 && data && data != loan_.data();
}

size_t ErrorData::room_for(uint32_t api_version, void* const& data, const size_t& size) const {
    return is_callers(api_version, data, size) ? std::min(size, loan_.size()) : loan_.size();
}

void ErrorData::give(std::span<const std::byte> bytes, uint32_t api_version, void*& data, size_t& size) {
    const size_t given = std::min(bytes.size(), room_for(api_version, data, size));
    if (!is_callers(api_version, data, size)) data = given > 0 ? loan_.data() : nullptr;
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
