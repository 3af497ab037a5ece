#include "daemon_process.h"

#include <spawn.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "harness/child.h"
#include "harness/wait.h"
#include "link/shm/socket.h"

namespace ibx::test {
namespace {

pid_t spawn(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), IBX_DAEMON);
    std::vector<char*> words(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i) words[i] = arguments[i].data();
    pid_t pid = 0;
    require(posix_spawn(&pid, IBX_DAEMON, nullptr, nullptr, words.data(), environ) == 0, "the daemon starts");
    return pid;
}

std::string proc_file(pid_t pid, const char* name) { return "/proc/" + std::to_string(pid) + "/" + name; }

} // namespace

DaemonProcess::DaemonProcess(const std::vector<std::string>& arguments)
    : socket_("/tmp/ibx-proxy-test-" + std::to_string(getpid())), pid_(spawn(arguments)) {
    wait_until("the daemon listens", [&] { return bool(shm::Socket::dial(socket_)); });
}

DaemonProcess::~DaemonProcess() {
    if (pid_ != 0) {
        EXPECT_EQ(end(SIGTERM), 0);
    }
    unlink(socket_.c_str());
}

int DaemonProcess::end(int signal) {
    kill(pid_, signal);
    return wait_for_exit(std::exchange(pid_, 0));
}

size_t DaemonProcess::fds() const {
    return std::distance(std::filesystem::directory_iterator(proc_file(pid_, "fd")), {});
}

size_t DaemonProcess::shared_mappings() const {
    std::ifstream maps(proc_file(pid_, "maps"));
    size_t count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find("memfd:ibx") != std::string::npos;
    return count;
}

double DaemonProcess::cpu_seconds() const {
    clockid_t clock;
    timespec used{};
    require(clock_getcpuclockid(pid_, &clock) == 0 && clock_gettime(clock, &used) == 0,
            "the daemon has a clock");
    return double(used.tv_sec) + double(used.tv_nsec) / 1e9;
}

int run_daemon(const std::vector<std::string>& arguments) { return wait_for_exit(spawn(arguments)); }

} // namespace ibx::test
