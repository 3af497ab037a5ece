#pragma once

// seccomp filters for the calling thread and what it starts. None can be undone.
namespace ibx::test {

// The call fails with EPERM, as under a container's profile.
void deny_call(long number);

// The ioctl PROCMAP_QUERY fails with ENOTTY, as before Linux 6.11.
void deny_mapping_query();

void die_on_any_call_but_exit();

} // namespace ibx::test
