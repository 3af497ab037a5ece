#pragma once

#include <optional>
#include <string>

// The limit on pinned memory (RLIMIT_MEMLOCK), and the messages that explain a failed registration.
namespace ibx {

constexpr char kMemlockRemedy[] =
    "raise it with 'ulimit -l unlimited', a memlock line in /etc/security/limits.conf, or "
    "LimitMEMLOCK=infinity in the systemd unit that starts the job";

// How many bytes this process may pin. Empty if there is no limit, or CAP_IPC_LOCK lifts it.
std::optional<size_t> memlock_limit();

// Whether less pinned memory elsewhere might cure this errno of a registration.
bool is_shortage(int error);

// The cause of a failed registration of `bytes`, with the remedy if it is the memlock limit.
std::string explain_pin_failure(int error, size_t bytes);

// Logs that explanation after its `consequence`.
void warn_of_pin_failure(const char* consequence, int error, size_t bytes) noexcept;

} // namespace ibx
