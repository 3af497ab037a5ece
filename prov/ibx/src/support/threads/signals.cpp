#include "support/threads/signals.h"

#include <cerrno>
#include <ctime>

#include "support/threads/cancellation.h"

namespace ibx {
namespace {

sigset_t only_sigpipe() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    return signals;
}

bool sigpipe_is_pending() {
    sigset_t pending;
    sigpending(&pending);
    return sigismember(&pending, SIGPIPE) == 1;
}

} // namespace

NoSigpipe::NoSigpipe() noexcept : blocked_(only_sigpipe()), was_pending_(sigpipe_is_pending()) {}

NoSigpipe::~NoSigpipe() {
    if (was_pending_) return;
    const Uncancellable uncancellable;
    const int code = errno;
    const sigset_t signals = only_sigpipe();
    constexpr timespec kNoWait{};
    sigtimedwait(&signals, nullptr, &kNoWait);
    errno = code;
}

} // namespace ibx
