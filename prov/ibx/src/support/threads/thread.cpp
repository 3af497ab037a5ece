#include "support/threads/thread.h"

#include <pthread.h>

#include <system_error>
#include <thread>

#include "support/failure.h"
#include "support/threads/fork.h"
#include "support/threads/signals.h"

namespace ibx {
namespace {

struct OwnThreads {
    std::atomic<unsigned> count = 0;
};

} // namespace

unsigned own_threads() noexcept { return per_process<OwnThreads>().count; }

void start_thread(const char* name, std::function<void()> body) try {
    sigset_t all;
    sigfillset(&all);
    const SignalsBlocked inherited_by_the_thread(all);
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
