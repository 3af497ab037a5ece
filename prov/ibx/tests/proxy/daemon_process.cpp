#include "daemon_process.h"

#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "harness/child.h"
#include "harness/wait.h"
#include "link/shm/socket.h"

namespace ibx::test {
namespace {

pid_t spawn(std::vector<std::string> arguments, PidNamespace pids = PidNamespace::shared) {
    arguments.insert(arguments.begin(),
                     daemon_is_on_soft_roce() ? variable("IBX_TEST_GUEST_DAEMON") : IBX_DAEMON);
    std::vector<char*> words(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i) words[i] = arguments[i].data();
    const long pid = check_system(
        syscall(SYS_clone, SIGCHLD | (pids == PidNamespace::own ? CLONE_NEWPID : 0), 0, 0, 0, 0));
    if (pid != 0) return pid_t(pid);
    execv(words[0], words.data());
    _exit(127);
}

std::string proc_file(pid_t pid, const char* name) { return "/proc/" + std::to_string(pid) + "/" + name; }

size_t status_field(pid_t pid, std::string_view name) {
    std::ifstream status(proc_file(pid, "status"));
    std::string line;
    while (std::getline(status, line) && !line.starts_with(name)) continue;
    return std::stoul(line.substr(name.size()));
}

} // namespace

bool daemon_is_on_soft_roce() { return !variable("IBX_TEST_GUEST_DAEMON").empty(); }

DaemonProcess::DaemonProcess(const std::vector<std::string>& arguments, PidNamespace pids)
    : socket_("/tmp/ibx-proxy-test-" + std::to_string(getpid())), pid_(spawn(arguments, pids)) {
    wait_until("the daemon listens", [&] { return bool(shm::Socket::dial(socket_)); });
}

DaemonProcess::~DaemonProcess() {
    if (pid_ != 0) {
        EXPECT_EQ(end(SIGTERM), 0);
    }
    unlink(socket_.c_str());
}

int DaemonProcess::end(int signal) {
    resume(); // first, since it would cancel the stop that a leak check makes at exit
    kill(pid_, signal);
    return wait_for_exit(std::exchange(pid_, 0));
}

void DaemonProcess::stop() const {
    check_system(kill(pid_, SIGSTOP));
    check_system(waitpid(pid_, nullptr, WUNTRACED));
}

void DaemonProcess::resume() const { check_system(kill(pid_, SIGCONT)); }

void DaemonProcess::break_adapter() const { check_system(kill(pid_, SIGUSR1)); }

size_t DaemonProcess::fds() const {
    return std::distance(std::filesystem::directory_iterator(proc_file(pid_, "fd")), {});
}

size_t DaemonProcess::shared_mappings() const {
    std::ifstream maps(proc_file(pid_, "maps"));
    size_t count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find("memfd:ibx") != std::string::npos;
    return count;
}

size_t DaemonProcess::threads() const { return status_field(pid_, "Threads:"); }
size_t DaemonProcess::pinned_kib() const { return status_field(pid_, "VmPin:"); }
size_t DaemonProcess::sleeps() const { return status_field(pid_, "voluntary_ctxt_switches:"); }

double DaemonProcess::cpu_seconds() const {
    clockid_t clock;
    timespec used{};
    require(clock_getcpuclockid(pid_, &clock) == 0 && clock_gettime(clock, &used) == 0,
            "the daemon has a clock");
    return double(used.tv_sec) + double(used.tv_nsec) / 1e9;
}

void await_event(Link& link, LinkEvent::Kind kind, const std::function<void()>& meanwhile) {
    wait_until("the link has the event", [&] {
        meanwhile();
        link.service(now());
        const auto events = link.poll();
        return std::any_of(events.begin(), events.end(),
                           [&](const LinkEvent& event) { return event.kind == kind; });
    });
}

int run_daemon(const std::vector<std::string>& arguments) { return wait_for_exit(spawn(arguments)); }

} // namespace ibx::test
