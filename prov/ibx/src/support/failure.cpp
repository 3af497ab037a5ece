#include "support/failure.h"

#include <cstring>

namespace ibx {

void fail_from_errno(const char* action) {
    const int code = errno ? errno : FI_EOTHER;
    fail(code, action, ": ", std::strerror(code),
         code == EMFILE ? "; raise the limit on open files (ulimit -n)" : "");
}

int code_of(const std::exception& caught) noexcept {
    const auto* failure = dynamic_cast<const Failure*>(&caught);
    return failure ? failure->code() : FI_ENOMEM;
}

} // namespace ibx
