#pragma once

#include <pthread.h>

// Keeps pthread_cancel from ending a thread inside ibx.
namespace ibx {

// Holds pthread_cancel off. glibc acts on it inside system calls, by unwinding the stack, which would leave
// ibx's state half changed and abort at the first noexcept function. So every path that makes a system call
// for the application has one of these, and a thread ends only where it sleeps.
class Uncancellable {
public:
    Uncancellable() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
    Uncancellable(const Uncancellable&) = delete;
    ~Uncancellable() { pthread_setcancelstate(before_, nullptr); }

    // Runs `body` as the application had set the thread. No caller may be noexcept.
    auto allow(auto body) const {
        struct Again {
            ~Again() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr); }
        } again;
        pthread_setcancelstate(before_, nullptr);
        return body();
    }

private:
    int before_;
};

} // namespace ibx
