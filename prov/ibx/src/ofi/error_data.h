#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

// The data and the text of error entries, on completion queues and event queues alike.
namespace ibx::ofi {

constexpr size_t kMaxErrorData = 256;

// Gives error entries their data: in the caller's buffer if it brought one, or else in one of its own, until
// the next entry. That buffer never moves, because programs pass the same entry again without clearing it.
class ErrorData {
public:
    // How much the entry can take, at least 1.
    size_t room_for(uint32_t api_version, void* const& data, const size_t& size) const;
    void give(std::span<const std::byte> bytes, uint32_t api_version, void*& data, size_t& size);

private:
    bool is_callers(uint32_t api_version, void* const& data, const size_t& size) const;

    std::array<std::byte, kMaxErrorData> own_buffer_;
};

// The strerror calls.
const char* error_text(int error, const char* reason, char* buffer, size_t size);

} // namespace ibx::ofi
