#include "harness/environment.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace ibx::test {
namespace {

std::string read_all(const Fd& file) {
    std::string text;
    char block[4096];
    while (const long size = check_system(pread(file.get(), block, sizeof block, off_t(text.size()))))
        text.append(block, size);
    return text;
}

std::string read_file(const char* path) { return read_all(Fd(check_system(open(path, O_RDONLY)))); }

std::vector<std::string> matching_lines(const std::string& text, const std::string& word) {
    std::vector<std::string> lines;
    for (size_t start = 0; start < text.size();) {
        const size_t end = std::min(text.find('\n', start), text.size());
        std::string line = text.substr(start, end - start);
        if (line.find(word) != std::string::npos) lines.push_back(std::move(line));
        start = end + 1;
    }
    return lines;
}

size_t count_entries(const char* path) {
    DIR* folder = opendir(path);
    require(folder != nullptr, "/proc is mounted");
    size_t count = 0;
    while (const dirent* entry = readdir(folder)) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

size_t status_bytes(const std::string& field) {
    const std::string line = matching_lines(read_file("/proc/self/status"), field).at(0);
    return std::stoul(line.substr(field.size())) * 1024;
}

void assign(const char* name, const char* value) {
    check_system(value != nullptr ? setenv(name, value, 1) : unsetenv(name));
}

} // namespace

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

Setting::Setting(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    assign(name, value);
}

Setting::~Setting() { assign(name_, before_ ? before_->c_str() : nullptr); }

bool on_verbs() { return variable("FI_IBX_LINK") == "verbs"; }

bool on_datagrams() { return on_verbs() && variable("FI_IBX_MAX_CONNECTIONS") == "0"; }
bool on_shm() { return variable("FI_IBX_LINK") == "shm"; }

std::string peer_link(bool in_this_process) {
    const bool differs = variable("FI_IBX_LINK") == "proxy" && !variable("IBX_TEST_PEER_LINK").empty() &&
                         !(in_this_process && variable("IBX_TEST_CONFINED") == "1");
    return variable(differs ? "IBX_TEST_PEER_LINK" : "FI_IBX_LINK");
}

void confine_if_asked() {
    if (variable("IBX_TEST_CONFINED") != "1") return;
    check_system(unshare(CLONE_NEWNS));
    check_system(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));
    check_system(mount("none", "/dev/infiniband", "tmpfs", MS_RDONLY, nullptr));
    const rlimit nothing{};
    check_system(setrlimit(RLIMIT_MEMLOCK, &nothing));
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct held[2];
    check_system(syscall(SYS_capget, &header, held));
    held[0].effective = held[0].permitted &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    check_system(syscall(SYS_capset, &header, held));
}

bool on_simulator() { return !variable("IBX_SIM").empty(); }
bool on_mlx5_model() { return variable("IBX_SIM") == "mlx5"; }
bool long_run() { return variable("IBX_TEST_LONG") == "1"; }

size_t scaled(size_t slow, size_t quick, size_t full) {
    if (long_run()) return full;
    return !on_shm() && !on_simulator() ? slow : quick;
}

LogCapture::LogCapture()
    : file_(check_system(memfd_create("log", MFD_CLOEXEC))),
      original_(check_system(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0))) {
    check_system(fcntl(file_.get(), F_SETFL, O_APPEND));
    check_system(dup2(file_.get(), STDERR_FILENO));
}

LogCapture::~LogCapture() {
    dup2(original_.get(), STDERR_FILENO);
    std::fputs(text().c_str(), stderr);
}

std::string LogCapture::text() const { return read_all(file_); }

std::vector<std::string> LogCapture::lines_with(const std::string& word) const {
    return matching_lines(text(), word);
}

Footprint footprint() {
    return {.fds = count_entries("/proc/self/fd"),
            .threads = count_entries("/proc/self/task"),
            .shared_mappings = matching_lines(read_file("/proc/self/maps"), "-s ").size(),
            .resident_bytes = status_bytes("VmRSS:"),
            .pinned_bytes = status_bytes("VmPin:"),
            .data_bytes = status_bytes("VmData:")};
}

void become_ordinary_user() {
    // A proxy daemon serves only the user that it was started for.
    const uid_t user = variable("IBX_TEST_USER").empty() ? 65534 : std::stoul(variable("IBX_TEST_USER"));
    if (geteuid() != 0) return;
    check_system(setgid(user));
    check_system(setuid(user));
    check_system(prctl(PR_SET_DUMPABLE, 1)); // as a process of that user is
}

void allow_all_descriptors() {
    rlimit limit{};
    check_system(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max;
    check_system(setrlimit(RLIMIT_NOFILE, &limit));
}

} // namespace ibx::test
