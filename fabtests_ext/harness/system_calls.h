#pragma once

// seccomp filters for the calling thread and what it starts. Neither can be undone.
namespace ibx::test {

// The call fails with EPERM, as under a container's profile.
void deny_call(long number);

void die_on_any_call_but_exit();

} // namespace ibx::test
