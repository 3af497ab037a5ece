// deny_call userfaultfd|process_vm_readv|PROCMAP_QUERY COMMAND...: runs the command as a container's profile
// or an older kernel might.
#include <sys/syscall.h>
#include <unistd.h>

#include <string_view>

#include "harness/system_calls.h"

int main(int count, char** arguments) {
    if (count < 3) return 2;
    const std::string_view call = arguments[1];
    if (call == "PROCMAP_QUERY") {
        ibx::test::deny_mapping_query();
    } else {
        ibx::test::deny_call(call == "userfaultfd" ? SYS_userfaultfd : SYS_process_vm_readv);
    }
    execvp(arguments[2], arguments + 2);
    return 127;
}
