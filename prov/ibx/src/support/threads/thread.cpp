#include "support/threads/thread.h"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>

#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx {
namespace {

class SignalsBlocked {
public:
    SignalsBlocked() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before_);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

private:
    sigset_t before_;
};

struct OwnThreads {
    std::atomic<unsigned> count = 0;
};

} // namespace

unsigned own_threads() noexcept { return per_process<OwnThreads>().count; }

void start_thread(const char* name, std::function<void()> body) try {
    const SignalsBlocked inherited_by_the_thread;
    std::thread thread([&count = per_process<OwnThreads>().count, body = std::move(body)] {
        ++count;
        body();
        --count;
    });
    pthread_setname_np(thread.native_handle(), name);
    thread.detach();
} catch (const std::system_error& error) {
    fail(FI_ENOMEM, "starting the ", name, " thread: ", error.what(),
         "; raise the process limit (ulimit -u)");
}

} // namespace ibx
