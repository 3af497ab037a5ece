#pragma once

#include "ofi/domain.h"
#include "ofi/error_data.h"
#include "ofi/wait_set.h"
#include "ofi/waiting.h"

namespace ibx::ofi {

struct Cq : Object<Cq, fid_cq> {
    Cq(Domain& owner, fi_cq_attr& attributes, void* context);

    void expect_source_errors();
    bool prepare_to_sleep();

    const Use<Domain> domain;
    Worker& worker;
    CompletionQueue queue;
    const fi_wait_obj wait_object;
    const bool has_threshold;
    bool signalled = false; // and no wait has ended for it yet
    uint64_t signals = 0;   // so that one signal ends every wait that is under way
    ErrorData error_data;
    TimePoint errors_read_at{}; // when the application last left no error behind
    std::optional<WaitSetMember> in_wait_set;
};

int open_cq(fid_domain* domain, fi_cq_attr* attributes, fid_cq** result, void* context) noexcept;

} // namespace ibx::ofi
