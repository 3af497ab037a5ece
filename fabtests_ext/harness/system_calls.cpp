#include "harness/system_calls.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

#include "harness/check.h"

namespace ibx::test {
namespace {

void install(std::span<sock_filter> steps) {
    const sock_fprog program{uint16_t(steps.size()), steps.data()};
    check_system(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    check_system(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

void filter(uint32_t number, uint32_t if_equal, uint32_t otherwise) {
    sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, if_equal), BPF_STMT(BPF_RET | BPF_K, otherwise)};
    install(steps);
}

} // namespace

void deny_call(long number) { filter(number, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW); }

void deny_mapping_query() {
    constexpr uint32_t kRequest = _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, 104);
    sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
                           BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kRequest, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOTTY),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    install(steps);
}

void die_on_any_call_but_exit() { filter(SYS_exit_group, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS); }

} // namespace ibx::test
