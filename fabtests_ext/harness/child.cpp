#include "harness/child.h"

#include "harness/wait.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

namespace ibx::test {
namespace {

int nursery_socket = -1;

// A request to the nursery: the child's end of its pipe, and its stderr.
struct Request {
    using Fds = std::array<int, 2>;

    char byte = 0;
    iovec data{&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(Fds))]{};
    msghdr message{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};

    void send(int socket, const Fds& fds) {
        cmsghdr* header = CMSG_FIRSTHDR(&message);
        *header = {.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        std::memcpy(CMSG_DATA(header), fds.data(), sizeof fds);
        check_system(sendmsg(socket, &message, 0));
    }

    bool receive(int socket, Fds& fds) {
        if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC) <= 0) return false;
        std::memcpy(fds.data(), CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fds);
        return true;
    }
};

std::pair<Fd, Fd> socket_pair() {
    int ends[2];
    check_system(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    return {Fd(ends[0]), Fd(ends[1])};
}

void send_text(Pipe& pipe, std::string_view text) {
    pipe.send(text.size());
    pipe.write(text.data(), text.size());
}

std::string receive_text(Pipe& pipe) {
    std::string text(pipe.receive<size_t>(), '\0');
    pipe.read(text.data(), text.size());
    return text;
}

void adopt_environment(Pipe& parent) {
    clearenv();
    for (std::string entry; !(entry = receive_text(parent)).empty();) {
        const size_t equals = entry.find('=');
        setenv(entry.substr(0, equals).c_str(), entry.substr(equals + 1).c_str(), 1);
    }
}

int run_child(Pipe parent) {
    try {
        parent.send(getpid());
        adopt_environment(parent);
        const auto entry = parent.receive<Child::Entry>();
        const std::string bytes = receive_text(parent);
        std::vector<std::max_align_t> body(bytes.size() / sizeof(std::max_align_t) + 1);
        std::memcpy(body.data(), bytes.data(), bytes.size());
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        entry(body.data(), parent);
    } catch (const std::exception& failure) {
        ADD_FAILURE() << "in a child process: " << failure.what();
    }
    std::fflush(nullptr);
    return testing::UnitTest::GetInstance()->ad_hoc_test_result().Failed() ? 1 : 0;
}

// Forks twice for each request, which makes the new process a child of the test's, a subreaper.
[[noreturn]] void run_nursery(int socket) {
    for (Request::Fds fds; Request().receive(socket, fds);) {
        Fd pipe(fds[0]);
        const Fd log(fds[1]);
        const pid_t middle = fork();
        if (middle == 0) {
            dup2(log.get(), STDERR_FILENO);
            close(socket);
            _exit(fork() == 0 ? run_child(Pipe(std::move(pipe))) : 0);
        }
        waitpid(middle, nullptr, 0);
        if (::write(socket, "!", 1) != 1) break;
    }
    _exit(0);
}

} // namespace

void Pipe::write(const void* bytes, size_t size) {
    check_system(::send(socket_.get(), bytes, size, MSG_NOSIGNAL));
}

void Pipe::read(void* bytes, size_t size, Where where) {
    if (size == 0) return;
    wait_until(
        "the other process speaks", [&] { return readable(); }, where);
    if (recv(socket_.get(), bytes, size, MSG_WAITALL) != ssize_t(size))
        fail("the other process ended", where);
}

bool Pipe::readable() const {
    pollfd watched{socket_.get(), POLLIN, 0};
    return poll(&watched, 1, 0) == 1;
}

void Pipe::sleep_until_readable(Where where) {
    pollfd watched{socket_.get(), POLLIN, 0};
    require(TEMP_FAILURE_RETRY(poll(&watched, 1, kPatienceMs)) == 1, "the other process speaks", where);
}

void Child::start(Entry entry, const void* body, size_t size) {
    require(nursery_socket >= 0, "start_nursery() was called");
    auto [mine, theirs] = socket_pair();
    socket_ = std::move(mine);
    Request().send(nursery_socket, {theirs.get(), STDERR_FILENO});
    char adopted = 0;
    check_system(::read(nursery_socket, &adopted, 1));
    pid_ = receive<pid_t>();
    for (char** entry = environ; *entry != nullptr; ++entry) send_text(*this, *entry);
    send_text(*this, "");
    send(entry);
    send_text(*this, {static_cast<const char*>(body), size});
}

void Child::kill() {
    if (pid_ == 0) return;
    ::kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void Child::stop() {
    check_system(::kill(pid_, SIGSTOP));
    check_system(waitpid(pid_, nullptr, WUNTRACED));
}

void Child::resume() { check_system(::kill(pid_, SIGCONT)); }

void Child::join(Where where) {
    const int status = wait_for_exit(pid_, where);
    pid_ = 0;
    if (status != 0) fail("the child process ended with status " + std::to_string(status), where);
}

int wait_for_exit(pid_t pid, Where where) {
    int status = 0;
    wait_until(
        "the child process ends", [&] { return check_system(waitpid(pid, &status, WNOHANG)) == pid; }, where);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void start_nursery() {
    check_system(prctl(PR_SET_CHILD_SUBREAPER, 1));
    auto [mine, theirs] = socket_pair();
    if (check_system(fork()) == 0) {
        close(mine.get());
        run_nursery(theirs.get());
    }
    static const Fd kept = std::move(mine);
    nursery_socket = kept.get();
}

} // namespace ibx::test
