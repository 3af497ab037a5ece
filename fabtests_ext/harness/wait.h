// Waits that drive progress, give way to other processes and end at a deadline.
#pragma once

#include "harness/check.h"

#include <rdma/fi_eq.h>

#include <chrono>
#include <functional>

namespace ibx::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Generous, for loaded machines and emulated guests. IBX_TEST_PATIENCE gives another number of seconds.
extern const std::chrono::seconds kPatience;
extern const int kPatienceMs;

// While one of these lives, the waits of the thread that made it drive the queue's domain.
class Driven {
public:
    explicit Driven(fid_cq* cq);
    Driven(const Driven&) = delete;
    ~Driven();

private:
    fid_cq* cq_;
};

// Drives each of this thread's queues once, taking no completion.
void progress();
void progress_for(Clock::duration duration);
// Has progress() also run this, for tests in which nothing happens by itself. An empty function removes it.
void while_waiting(std::function<void()> work);

void wait_until(const char* what, const std::function<bool()>& done, Where where = {});

// Repeats a call while it gives -FI_EAGAIN, and returns its last result.
long retry(const std::function<long()>& call, Where where = {});
// The same, for a call that must be accepted.
void post(const std::function<long()>& call, Where where = {});

// Runs task(0) to task(count - 1) on a thread each, and passes on the first failure.
void in_threads(size_t count, const std::function<void(size_t)>& task);

// Ends the process if it is still running after `limit`. Each test starts with a limit of its own.
void set_watchdog(std::chrono::seconds limit);

} // namespace ibx::test
