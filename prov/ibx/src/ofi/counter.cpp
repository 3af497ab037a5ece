#include "ofi/counter.h"

#include <algorithm>

#include "ofi/in_turn.h"

namespace ibx::ofi {
namespace {

template <uint64_t Counter::*value>
uint64_t read_counter(fid_cntr* handle) {
    uint64_t result = 0; // these calls have no way to fail
    Cntr::data_call(handle, [&](Cntr& cntr) {
        cntr.worker->poll();
        cntr.counter.collect();
        result = cntr.counter.*value;
        if (value == &Counter::errors) cntr.errors_seen = result;
    });
    return result;
}

// A control call, because a second thread may use it to wake a waiter, whatever the threading model.
template <uint64_t Counter::*value, bool adds>
int change(fid_cntr* handle, uint64_t amount) {
    return Cntr::control_call(handle, [&](Cntr& cntr) {
        cntr.counter.collect();
        cntr.counter.*value = (adds ? cntr.counter.*value : 0) + amount;
        if (value == &Counter::errors) cntr.errors_seen = (adds ? cntr.errors_seen : 0) + amount;
        if (!adds) ++cntr.times_set;
        cntr.counter.changed();
    });
}

// An error from before the call ends the wait only if the application has not seen it. The service thread may
// have counted it a moment ago, and the wait could then last for ever.
// A signal does not end it: fi_cntr(3) has no result for that, and callers take any failure as fatal.
int wait(fid_cntr* handle, uint64_t threshold, int timeout) {
    Cntr& cntr = Cntr::from(handle);
    Counter& counter = cntr.counter;
    return sleeping([&](const Uncancellable& uncancellable) {
        uint64_t errors_before;
        {
            const Turn turn(cntr);
            const BiasedLock::Owner held(cntr.worker->lock);
            counter.collect();
            if (counter.successes >= threshold) return 0;
            if (!counter.wakeup) counter.open_wakeup(cntr.worker->wake_fds());
            cntr.note_errors_read();
            errors_before = cntr.errors_seen;
        }
        int result = -FI_ETIMEDOUT;
        const TimePoint deadline = deadline_after(timeout);
        const auto ready = [&](bool last_look) {
            if (last_look) counter.arm_for_region_writes();
            counter.collect();
            if (counter.successes >= threshold) {
                result = 0;
            } else if (counter.errors != errors_before) {
                cntr.errors_seen = counter.errors;
                result = -FI_EAVAIL;
            }
            return result != -FI_ETIMEDOUT;
        };
        while (cntr.wait(*counter.wakeup, deadline, uncancellable, ready) == Cntr::WaitEnd::signal) continue;
        return result;
    });
}

int control_counter(fid* handle, int command, void* argument) {
    return Cntr::control_call(handle, [&](Cntr& cntr) {
        const int fd = cntr.wait_object == FI_WAIT_NONE ? -1 : cntr.counter.wakeup->export_fd();
        return control_wait(command, argument, cntr.wait_object, fd);
    });
}

fi_ops counter_fid_ops = fid_ops(Cntr::close, kUnsupported, control_counter);

fi_ops_cntr counter_ops{
    .size = sizeof(fi_ops_cntr),
    .read = read_counter<&Counter::successes>,
    .readerr = read_counter<&Counter::errors>,
    .add = change<&Counter::successes, true>,
    .set = change<&Counter::successes, false>,
    .wait = wait,
    .adderr = change<&Counter::errors, true>,
    .seterr = change<&Counter::errors, false>,
};

fi_ops_cntr counter_ops_in_turn{
    .size = sizeof(fi_ops_cntr),
    .read = InTurn<Cntr, counter_ops, &fi_ops_cntr::read, CallKind::polls>(),
    .readerr = InTurn<Cntr, counter_ops, &fi_ops_cntr::readerr, CallKind::polls>(),
    .add = change<&Counter::successes, true>,
    .set = change<&Counter::successes, false>,
    .wait = wait,
    .adderr = change<&Counter::errors, true>,
    .seterr = change<&Counter::errors, false>,
};

} // namespace

Cntr::Cntr(Domain& owner, const fi_cntr_attr& attributes, void* context)
    : Object(FI_CLASS_CNTR, counter_fid_ops, context),
      Resident(owner.workers),
      domain(owner),
      wait_object(choose_wait_object(attributes.wait_obj)) {
    owner.refuse_if_inherited();
    require(attributes.events == FI_CNTR_EVENTS_COMP, "counters count completions only", FI_ENOSYS);
    require_flags(attributes.flags, 0);
    counter.has_many_workers = !pool.serialised;
    if (wait_object != FI_WAIT_NONE) counter.open_wakeup(worker->links.wake_fds());
    ops = pool.serialised ? &counter_ops : &counter_ops_in_turn;
    if (attributes.wait_obj == FI_WAIT_SET)
        in_wait_set_.emplace(attributes.wait_set, fid, counter.wakeup->export_armed_fd());
}

void Cntr::ErrorSource::Remove::operator()(Cntr* cntr) const {
    const auto entry = cntr->error_sources_.find(queue);
    if (--entry->second == 0) cntr->error_sources_.erase(entry);
}

void Cntr::note_errors_read() {
    const auto was_read = [this](const auto& entry) {
        const Cq* cq = entry.first;
        return cq && (!cq->queue.has_error() || cq->errors_read_at > counter.last_error_at);
    };
    if (errors_seen != counter.errors && std::ranges::all_of(error_sources_, was_read))
        errors_seen = counter.errors;
}

bool Cntr::prepare_to_sleep() {
    const Turn turn(*this);
    const BiasedLock::Owner held(worker->lock);
    require(wait_object != FI_WAIT_NONE, "the counter has no wait object");
    counter.arm_for_region_writes();
    if (!worker->settle() || has_changed_since(values_at_trywait_)) return false;
    counter.wakeup->arm();
    return true;
}

} // namespace ibx::ofi
