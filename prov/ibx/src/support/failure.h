#pragma once

#include <rdma/fi_errno.h>

#include <cerrno>
#include <stdexcept>

#include "support/text.h"

// The one exception type of ibx, and the helpers that throw it.
namespace ibx {

// What set-up code throws: a positive FI_E… code, and a message with the cause and the remedy.
// It is logged once, by whoever catches it.
class Failure : public std::runtime_error {
public:
    Failure(int code, const std::string& message) : std::runtime_error(message), code_(code) {}
    int code() const noexcept { return code_; }

private:
    int code_;
};

[[noreturn, gnu::cold, gnu::noinline]] void fail(int code, const auto&... parts) {
    throw Failure(code, concat(parts...));
}

// Throws errno, as "<action>: <description>", with the remedy where a process limit is the cause.
[[noreturn]] void fail_from_errno(const char* action);

// Passes on the result of a call that reports failure as a negative number and errno.
auto checked(std::signed_integral auto result, const char* action) {
    if (result < 0) fail_from_errno(action);
    return result;
}

// The same for a call that reports failure as a null pointer.
template <typename T>
T* checked(T* result, const char* action) {
    if (!result) fail_from_errno(action);
    return result;
}

// The code for something caught: anything but a Failure is the standard library running out of room.
int code_of(const std::exception& caught) noexcept;

} // namespace ibx
