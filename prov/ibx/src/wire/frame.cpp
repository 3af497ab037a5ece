#include "wire/frame.h"

#include "support/failure.h"

namespace ibx {

void violation(const char* what) { fail(EPROTO, "protocol violation: ", what); }

int error_of(wire::Status status) {
    using enum wire::Status;
    return status == cancelled ? FI_ECANCELED : status == failed ? FI_EREMOTEIO : FI_EACCES;
}

const char* describe(wire::Status status) {
    using enum wire::Status;
    if (status == bad_key)
        return "the target has no open region with that key, or none for this authorization key";
    if (status == out_of_bounds) return "the range lies outside the target's region";
    if (status == no_right) return "the target's region does not allow that access";
    return status == cancelled ? "the send was cancelled" : "the peer could not move the data";
}

wire::Status read_status(const wire::Header& header) {
    if (header.detail > uint16_t(wire::Status::failed)) violation("a status is unknown");
    return wire::Status(header.detail);
}

} // namespace ibx
