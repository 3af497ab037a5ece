#include "memory/memlock.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "support/log.h"

namespace ibx {
namespace {

// The kernel honours the capability only in the first user namespace, which always has this inode.
bool in_first_user_namespace() {
    constexpr ino_t kFirstUserNamespace = 0xeffffffd;
    struct stat own {};
    return stat("/proc/self/ns/user", &own) != 0 || own.st_ino == kFirstUserNamespace;
}

bool may_ignore_the_limit() {
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
    syscall(SYS_capget, &header, sets);
    return (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) &&
           in_first_user_namespace();
}

size_t pinned_kib() {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "VmPin:") continue;
    size_t kib = 0;
    status >> kib;
    return kib;
}

} // namespace

std::optional<size_t> memlock_limit() {
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY || may_ignore_the_limit()) return std::nullopt;
    return limit.rlim_cur;
}

// A limit of zero gives EPERM.
bool is_shortage(int error) { return error == ENOMEM || error == EPERM || error == EAGAIN; }

std::string explain_pin_failure(int error, size_t bytes) {
    const size_t kib = (bytes + 1023) / 1024;
    std::string cause = concat("cannot register ", kib, " KiB: ", std::strerror(error));
    if (!is_shortage(error)) return cause;
    const auto limit = memlock_limit();
    if (!limit) {
        return cause + "; no memlock limit (ulimit -l) applies, so the adapter or the machine is out of room";
    }
    return concat(cause, "; the memlock limit is ", *limit / 1024, " KiB and at least ", pinned_kib() + kib,
                  " KiB is needed; ", kMemlockRemedy);
}

void warn_of_pin_failure(const char* consequence, int error, size_t bytes) noexcept try {
    log::error(consequence, ": ", explain_pin_failure(error, bytes));
} catch (const std::bad_alloc&) {
    log::error(consequence);
}

} // namespace ibx
