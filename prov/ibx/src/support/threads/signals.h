#pragma once

#include <csignal>

// Keeps signals from the calling thread for a while. Neither class changes errno.
namespace ibx {

class SignalsBlocked {
public:
    explicit SignalsBlocked(const sigset_t& signals) noexcept {
        pthread_sigmask(SIG_BLOCK, &signals, &before_);
    }
    SignalsBlocked(const SignalsBlocked&) = delete;
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

private:
    sigset_t before_;
};

// Discards the SIGPIPE that a call raises, and leaves one that was pending before. Soft iWARP writes to its
// TCP socket in the thread of the caller, so a peer that has just gone would otherwise end this process.
class NoSigpipe {
public:
    NoSigpipe() noexcept;
    ~NoSigpipe();

private:
    SignalsBlocked blocked_;
    bool was_pending_;
};

} // namespace ibx
