#pragma once

#include "completion/event_queue.h"
#include "ofi/error_data.h"
#include "ofi/fabric.h"
#include "ofi/wait_set.h"

// fi_eq(3). It owns an EventQueue. Reading it progresses no worker; the service thread does that.
namespace ibx::ofi {

struct Eq : Object<Eq, fid_eq> {
    Eq(Fabric& owner, const fi_eq_attr* attributes, void* context);

    bool prepare_to_sleep();

    const Use<Fabric> fabric;
    const fi_wait_obj wait_object;
    EventQueue events;

    // Of the error last read. Its err_data is the peer's reject data, so its text is kept separately.
    ErrorData error_data;
    std::string error_reason;
    int error_code = 0;

    std::optional<WaitSetMember> in_wait_set;
};

} // namespace ibx::ofi
