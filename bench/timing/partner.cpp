#include "timing/partner.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace ibx::bench {
namespace {

constexpr size_t kLongestMessage = 16384;

void check(const char* what, bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

std::array<unsigned, 2> first_allowed_cpus() {
    cpu_set_t allowed;
    check("sched_getaffinity", sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    std::vector<unsigned> cpus;
    for (unsigned cpu = 0; cpu < CPU_SETSIZE && cpus.size() < 2; ++cpu) {
        if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    }
    return {cpus.front(), cpus.back()};
}

void pin_to(unsigned cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    check("cannot run on a CPU given by --cpus", sched_setaffinity(0, sizeof only, &only) == 0);
}

// A leader that spins on the transport would otherwise wait for a dead follower for ever.
void exit_when_child_fails() {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART;
    action.sa_sigaction = [](int, siginfo_t* child, void*) {
        if (child->si_code != CLD_EXITED || child->si_status != 0) _exit(1);
    };
    sigaction(SIGCHLD, &action, nullptr);
}

void await(const std::atomic<uint64_t>& line, uint64_t value) {
    for (unsigned spins = 1; line.load(std::memory_order_acquire) != value; ++spins) {
        if (spins % (1U << 16) == 0) sched_yield();
    }
}

} // namespace

Partner::Partner(std::optional<std::array<unsigned, 2>> cpus) {
    const auto [leader_cpu, follower_cpu] = cpus ? *cpus : first_allowed_cpus();
    void* shared = mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check("mmap", shared != MAP_FAILED);
    lines_ = static_cast<SharedLine*>(shared);

    std::array<int, 2> ends{};
    check("socketpair", socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0);
    exit_when_child_fails();
    follower_ = fork();
    check("fork", follower_ >= 0);
    socket_ = ends[leading() ? 0 : 1];
    close(ends[leading() ? 1 : 0]);
    if (!leading()) prctl(PR_SET_PDEATHSIG, SIGKILL);
    // Yama would deny the follower single-copy transfers from its parent; MPI libraries do the same.
    if (leading()) prctl(PR_SET_PTRACER, follower_);
    pin_to(leading() ? leader_cpu : follower_cpu);
}

Partner::~Partner() {
    close(socket_);
    munmap(lines_, kSharedBytes);
}

void Partner::send(const std::string& message) const {
    check("writing to the other process", ::send(socket_, message.data(), message.size(), MSG_NOSIGNAL) > 0);
}

std::string Partner::receive() const {
    std::array<char, kLongestMessage> message;
    const ssize_t length = recv(socket_, message.data(), message.size(), 0);
    if (length <= 0) throw std::runtime_error("the other process has gone");
    return {message.data(), static_cast<size_t>(length)};
}

std::string Partner::exchange(const std::string& message) const {
    send(message);
    return receive();
}

std::string Partner::exchange(const std::string& message, Endpoint& endpoint) const {
    send(message);
    endpoint.progress_until([&] { return has_message(); });
    return receive();
}

void Partner::bounce(size_t lines, size_t round_trips) {
    std::atomic<uint64_t>& ping = lines_[0].value;
    std::atomic<uint64_t>& pong = lines_[lines - 1].value;
    const uint64_t first = bounces_;
    bounces_ += 2 * round_trips;
    for (uint64_t count = first; count < bounces_; count += 2) {
        if (leading()) {
            ping.store(count + 1, std::memory_order_release);
            await(pong, count + 2);
        } else {
            await(ping, count + 1);
            pong.store(count + 2, std::memory_order_release);
        }
    }
}

bool Partner::has_message() const {
    pollfd watch{.fd = socket_, .events = POLLIN};
    return poll(&watch, 1, 0) > 0;
}

bool Partner::follower_succeeded() const {
    int status = 0;
    return waitpid(follower_, &status, 0) == follower_ && status == 0;
}

} // namespace ibx::bench
