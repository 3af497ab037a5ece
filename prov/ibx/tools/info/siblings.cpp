#include "info/siblings.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>

#include "support/failure.h"

namespace ibx::info {
namespace {

int read_from(pid_t other) {
    static char byte;
    const iovec place{&byte, 1};
    return process_vm_readv(other, &place, 1, &place, 1, 0) == 1 ? 0 : errno;
}

} // namespace

// Yama lets a process read itself and its children, so only siblings show what two ranks may do.
int try_reading_a_sibling() {
    int ends[2];
    checked(pipe(ends), "creating a pipe");
    const pid_t target = checked(fork(), "starting a process");
    if (target == 0) {
        close(ends[1]);
        char never;
        _exit(read(ends[0], &never, 1));
    }
    const pid_t reader = checked(fork(), "starting a process");
    if (reader == 0) _exit(read_from(target));
    int status = 0;
    waitpid(reader, &status, 0);
    for (const int end : ends) close(end);
    waitpid(target, nullptr, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}

void give_up_reading_memory() {
    sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog filter{std::size(steps), steps};
    // Where filters are refused, the loopback only shows other size limits than ranks would have.
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0) prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

} // namespace ibx::info
