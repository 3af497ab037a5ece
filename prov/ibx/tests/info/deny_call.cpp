// deny_call userfaultfd|process_vm_readv COMMAND...: runs the command as a container's profile might.
#include <sys/syscall.h>
#include <unistd.h>

#include <string_view>

#include "harness/system_calls.h"

int main(int count, char** arguments) {
    if (count < 3) return 2;
    ibx::test::deny_call(std::string_view(arguments[1]) == "userfaultfd" ? SYS_userfaultfd
                                                                         : SYS_process_vm_readv);
    execvp(arguments[2], arguments + 2);
    return 127;
}
