#include "harness/check.h"

#include <rdma/fi_errno.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

namespace ibx::test {

void fail(const std::string& why, Where where) {
    throw std::runtime_error(std::string(where.file) + ":" + std::to_string(where.line) + ": " + why);
}

void require(bool holds, const char* what, Where where) {
    if (!holds) fail(std::string("expected that ") + what, where);
}

long check(long result, Where where) {
    if (result < 0) fail(std::string("the call failed: ") + fi_strerror(static_cast<int>(-result)), where);
    return result;
}

long check_system(long result, Where where) {
    if (result < 0) fail(std::string("the system call failed: ") + std::strerror(errno), where);
    return result;
}

Fd::~Fd() {
    if (number_ >= 0) close(number_);
}

} // namespace ibx::test
