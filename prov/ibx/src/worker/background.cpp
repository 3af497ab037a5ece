#include "worker/background.h"

#include "support/failure.h"

namespace ibx {

TimePoint Upkeep::serve(TimePoint now, bool) noexcept {
    if (adapter_) run_near(*std::exchange(adapter_, std::nullopt));
    const BiasedLock::AnyThread held(engine_.lock, kServicePatience);
    return held ? engine_.keep_up(now) : kBusy;
}

void Standby::park() {
    watched_.add(engine_.standby_event.fd());
    for (const int fd : engine_.wake_fds()) watched_.add(fd);
    parked_ = true;
}

void Standby::unpark() noexcept {
    engine_.standby_parked = parked_ = false;
    watched_.remove(engine_.standby_event.fd());
    for (const int fd : engine_.wake_fds()) watched_.remove(fd);
}

TimePoint Standby::serve(TimePoint now, bool signalled) noexcept {
    if (engine_.was_polled()) {
        last_active_ = now;
        if (parked_) unpark();
    }
    if (now < last_active_ + tick_) return last_active_ + tick_;

    const BiasedLock::AnyThread held(engine_.lock, kServicePatience);
    if (!held) return kBusy;
    engine_.standby_parked = false;
    if (engine_.progress()) return now;
    engine_.standby_event.clear();
    if (!engine_.prepare_to_sleep()) return now;

    const bool just_armed = signalled || !parked_;
    try {
        if (!parked_) park();
    } catch (const std::exception&) {
        unpark(); // ticking does the same job, only later
    }
    engine_.standby_parked = parked_;
    // A sender that had not yet seen the links armed rings no bell, so look once more.
    return just_armed ? now + tick_ : kNever;
}

} // namespace ibx
