#include "info/live_state.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "support/failure.h"
#include "support/handles.h"
#include "support/net/unix_socket.h"
#include "worker/state_socket.h"

namespace ibx::info {
namespace {

constexpr timeval kAnswerTime{.tv_sec = 10};

[[noreturn]] void explain_refusal(pid_t pid) {
    struct stat process {};
    if (stat(concat("/proc/", pid).c_str(), &process) != 0) fail(FI_ENOENT, "there is no process ", pid);
    if (process.st_uid != geteuid()) {
        fail(FI_EACCES, "process ", pid, " belongs to user ", process.st_uid, "; run ibx_info as that user");
    }
    fail(FI_ENOENT, "process ", pid, " has no ibx domain open, or is in another network namespace");
}

// By a signal. A tracer's stops may be brief, and may leave the service thread running.
bool is_stopped(pid_t pid) {
    std::ifstream status(concat("/proc/", pid, "/status"));
    for (std::string line; std::getline(status, line);) {
        if (line.starts_with("State:\tT")) return true;
    }
    return false;
}

UniqueFd connect_to(pid_t pid) {
    UniqueFd socket(checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "creating a socket"));
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
        setsockopt(socket.get(), SOL_SOCKET, option, &kAnswerTime, sizeof kAnswerTime);
    }
    const UnixAddress name('\0' + state_socket_name(geteuid(), pid));
    if (connect(socket.get(), name.get(), name.size()) != 0) {
        if (errno == ECONNREFUSED) explain_refusal(pid);
        fail_from_errno("connecting to the process");
    }

    // Anyone can bind an abstract name.
    const ucred peer = peer_of(socket.get());
    if (peer.uid != geteuid()) fail(FI_EACCES, "user ", peer.uid, " answers in the name of process ", pid);
    return socket;
}

} // namespace

std::vector<std::string> read_live_state(pid_t pid) {
    const UniqueFd socket = connect_to(pid);
    if (is_stopped(pid)) fail(FI_EAGAIN, "process ", pid, " is stopped; resume it with kill -CONT");
    std::stringstream text;
    char block[4096];
    while (const ssize_t size = read(socket.get(), block, sizeof block)) {
        if (size < 0 && errno == EAGAIN) {
            fail(FI_ETIMEDOUT, "process ", pid, " has not answered in ", kAnswerTime.tv_sec,
                 " seconds; resume it if it is in a debugger");
        }
        text.write(block, checked(size, "reading the state"));
    }
    std::vector<std::string> lines;
    for (std::string line; std::getline(text, line);) lines.push_back(line);
    return lines;
}

} // namespace ibx::info
