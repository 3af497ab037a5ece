#pragma once

#include "ofi/cq.h"

// fi_cntr(3). It owns a Counter, and tracks the errors that were seen, so that each ends only one wait.
namespace ibx::ofi {

struct Cntr : Object<Cntr, fid_cntr>, Resident {
    Cntr(Domain& owner, const fi_cntr_attr& attributes, void* context);

    // One side of an endpoint, which counts its errors here and writes them to `queue`, if it has one.
    // It is made and destroyed under the worker's lock.
    class ErrorSource {
    public:
        ErrorSource(Cntr& cntr, const Cq* queue) : cntr_(nullptr, {queue}) {
            ++cntr.error_sources_[queue];
            cntr_.reset(&cntr);
        }

    private:
        struct Remove {
            void operator()(Cntr* cntr) const;
            const Cq* queue;
        };
        std::unique_ptr<Cntr, Remove> cntr_;
    };

    // A snapshot, to detect changes. It has times_set, because counts after a set can restore a value.
    using Values = std::array<uint64_t, 3>;
    // Renews the snapshot. Other workers may count at any time, so it collects only once.
    bool has_changed_since(Values& snapshot) {
        counter.collect();
        const Values current{counter.successes, counter.errors, times_set};
        return std::exchange(snapshot, current) != current;
    }

    bool prepare_to_sleep();

    // Adds to errors_seen those that the application has read from completion queues.
    void note_errors_read();

    const Use<Domain> domain;
    Counter counter;
    const fi_wait_obj wait_object;
    uint64_t errors_seen = 0; // by the application, so that each error ends one wait
    uint64_t times_set = 0;

private:
    Values values_at_trywait_{};
    std::unordered_map<const Cq*, size_t> error_sources_; // how many each queue has
    std::optional<WaitSetMember> in_wait_set_;
};

} // namespace ibx::ofi
