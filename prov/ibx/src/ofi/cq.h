#pragma once

#include "ofi/domain.h"

// fi_cq(3). It owns a CompletionQueue. Reading it or waiting on it progresses its whole worker.
namespace ibx::ofi {

struct Cq : Object<Cq, fid_cq>, Resident {
    Cq(Domain& owner, fi_cq_attr& attributes, void* context);

    void expect_source_errors();
    bool prepare_to_sleep();

    const Use<Domain> domain;
    CompletionQueue queue;
    const fi_wait_obj wait_object;
    const bool has_threshold;
    bool signalled = false; // fi_cq_signal was called, and no wait has ended for it yet
    // For reads that find entries waiting: now and then one looks whether the queue is shrinking.
    uint8_t reads_until_look = 0;
    size_t size_at_last_look = 0;
    uint64_t signals = 0; // so that one signal ends every wait that is under way
    ErrorData error_data;
    TimePoint errors_read_at{}; // when the application last read the only remaining error
    std::optional<WaitSetMember> in_wait_set;
};

} // namespace ibx::ofi
