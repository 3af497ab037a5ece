#include "harness/wait.h"

#include <rdma/fi_errno.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <exception>
#include <thread>
#include <vector>

namespace ibx::test {
namespace {

thread_local std::vector<fid_cq*> driven_queues;
thread_local std::function<void()> waiting_work;

// A yield can cost a whole time slice on a loaded machine, so a wait polls a few times first.
constexpr unsigned kPollsPerYield = 16;

long patience_seconds() {
    const char* text = std::getenv("IBX_TEST_PATIENCE");
    return text != nullptr ? std::stol(text) : 40;
}

} // namespace

const std::chrono::seconds kPatience(patience_seconds());
const int kPatienceMs = kPatience / 1ms;

Driven::Driven(fid_cq* cq) : cq_(cq) { driven_queues.push_back(cq); }
Driven::~Driven() { std::erase(driven_queues, cq_); }

void progress() {
    for (fid_cq* cq : driven_queues) fi_cq_read(cq, nullptr, 0);
    if (waiting_work) waiting_work();
}

void while_waiting(std::function<void()> work) { waiting_work = std::move(work); }

void progress_for(Clock::duration duration) {
    const auto end = Clock::now() + duration;
    do {
        progress();
        usleep(200);
    } while (Clock::now() < end);
}

void wait_until(const char* what, const std::function<bool()>& done, Where where) {
    const auto start = Clock::now();
    for (unsigned polls = 1; !done(); ++polls) {
        progress();
        if (polls % kPollsPerYield != 0) continue;
        const auto waited = Clock::now() - start;
        if (waited > kPatience) fail(std::string("timed out waiting until ") + what, where);
        waited < 20ms ? sched_yield() : usleep(100);
    }
}

long retry(const std::function<long()>& call, Where where) {
    long result = call();
    if (result != -FI_EAGAIN) return result;
    wait_until(
        "the call is accepted", [&] { return (result = call()) != -FI_EAGAIN; }, where);
    return result;
}

void post(const std::function<long()>& call, Where where) { check(retry(call, where), where); }

void in_threads(size_t count, const std::function<void(size_t)>& task) {
    std::vector<std::exception_ptr> failures(count);
    std::vector<std::thread> threads;
    threads.reserve(count);
    for (size_t index = 0; index < count; ++index) {
        threads.emplace_back([&, index] {
            try {
                task(index);
            } catch (...) {
                failures[index] = std::current_exception();
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    for (const std::exception_ptr& failure : failures)
        if (failure) std::rethrow_exception(failure);
}

void set_watchdog(std::chrono::seconds limit) {
    std::signal(SIGALRM, [](int) {
        constexpr char kText[] = "watchdog: the test did not finish in time\n";
        _exit(write(STDOUT_FILENO, kText, sizeof kText - 1) < 0 ? 2 : 1);
    });
    alarm(limit.count());
}

} // namespace ibx::test
