// What a test run was asked for, and what the process around it holds.
#pragma once

#include "harness/check.h"

#include <optional>
#include <string>
#include <vector>

namespace ibx::test {

// The variable's value, or "" when it is not set.
std::string variable(const char* name);

// Sets an environment variable for a scope. A null value unsets it.
class Setting {
public:
    Setting(const char* name, const char* value);
    Setting(const Setting&) = delete;
    ~Setting();

private:
    const char* name_;
    std::optional<std::string> before_;
};

// FI_IBX_LINK is verbs, on a real or the simulated adapter.
bool on_verbs();
// And FI_IBX_MAX_CONNECTIONS is 0.
bool on_datagrams();
// FI_IBX_LINK is shm.
bool on_shm();
// The link of a Pair's second endpoint and of a Partner: IBX_TEST_PEER_LINK, or else FI_IBX_LINK. A
// confined process opens every endpoint of its own on FI_IBX_LINK.
std::string peer_link(bool in_this_process);
// Takes the adapter and the right to pin memory from this process, but not from its Child processes.
// IBX_TEST_CONFINED=1 asks for it, and it needs root.
void confine_if_asked();
// IBX_SIM is set: the adapter is simulated and reaches no other process.
bool on_simulator();
// IBX_SIM is mlx5: the simulated adapter lies beneath the real libmlx5, and works on a thread of its own.
bool on_mlx5_model();
// IBX_TEST_LONG=1 asks for the full counts and sizes.
bool long_run();
// How often to repeat: `quick` by default, `full` in a long run, and `slow` on a kernel's adapter, which may
// be an emulated guest's.
size_t scaled(size_t slow, size_t quick, size_t full);

// Collects what the process writes to stderr during a scope, and passes it on afterwards.
class LogCapture {
public:
    LogCapture();
    LogCapture(const LogCapture&) = delete;
    ~LogCapture();

    [[nodiscard]] std::string text() const;
    [[nodiscard]] std::vector<std::string> lines_with(const std::string& word) const;

private:
    Fd file_;
    Fd original_;
};

// What the kernel says this process holds.
struct Footprint {
    size_t fds;
    size_t threads;
    size_t shared_mappings;
    size_t resident_bytes;
    size_t pinned_bytes;
    size_t data_bytes; // as RLIMIT_DATA counts them
};
Footprint footprint();

// Gives up root, which is exempt from several limits. Only a Child should.
void become_ordinary_user();

// Raises the limit on open files as far as it goes.
void allow_all_descriptors();

} // namespace ibx::test
