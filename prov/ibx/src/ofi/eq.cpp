#include "ofi/eq.h"

#include <algorithm>
#include <cstring>

namespace ibx::ofi {
namespace {

using Event = EventQueue::Event;

// Returns the entry's size. Connection data that does not fit is cut off.
ssize_t write_entry(Event& event, bool peek, void* buffer, size_t size) {
    auto* out = static_cast<std::byte*>(buffer);
    const bool about_connection = event.subject && event.type >= FI_CONNREQ && event.type <= FI_SHUTDOWN;
    if (!buffer && !about_connection) return 0; // the caller wants only the type
    const size_t header = about_connection ? sizeof(fi_eq_cm_entry) : 0;
    if (size < (about_connection ? header : event.data.size())) return -FI_ETOOSMALL;
    if (about_connection) {
        const void* const fields[]{event.subject, peek ? event.info.get() : event.info.release()};
        std::memcpy(out, fields, header);
    }
    const size_t data_size = std::min(event.data.size(), size - header);
    std::copy_n(event.data.begin(), data_size, out + header);
    return static_cast<ssize_t>(header + data_size);
}

ssize_t read(fid_eq* handle, uint32_t* type, void* buffer, size_t size, uint64_t flags) {
    return guarded([&] {
        Eq& eq = Eq::from(handle);
        eq.refuse_if_inherited();
        require_flags(flags, FI_PEEK);
        require(buffer || size == 0, "fi_eq_read got no buffer");
        ssize_t result = -FI_EAGAIN;
        eq.events.read([&](Event* event) {
            if (!event) return false;
            result = event->error ? -FI_EAVAIL : write_entry(*event, flags & FI_PEEK, buffer, size);
            if (result >= 0 && type) *type = event->type;
            return result >= 0 && !(flags & FI_PEEK);
        });
        return result;
    });
}

ssize_t read_error(fid_eq* handle, fi_eq_err_entry* entry, uint64_t flags) {
    return guarded([&] {
        Eq& eq = Eq::from(handle);
        eq.refuse_if_inherited();
        require(entry, "fi_eq_readerr got no entry");
        require_flags(flags, FI_PEEK);
        ssize_t result = -FI_EAGAIN;
        eq.events.read([&](Event* event) {
            if (!event || !event->error) return false;
            eq.error_reason = event->reason;
            entry->fid = event->subject;
            entry->context = event->context ? *event->context : event->subject->context;
            entry->data = event->index;
            entry->err = entry->prov_errno = eq.error_code = event->error;
            eq.error_data.give(event->data, eq.fabric->api_version, entry->err_data, entry->err_data_size);
            result = sizeof *entry;
            return !(flags & FI_PEEK);
        });
        return result;
    });
}

ssize_t write(fid_eq* handle, uint32_t type, const void* buffer, size_t size, uint64_t flags) {
    return guarded([&] {
        Eq::from(handle).refuse_if_inherited();
        require_flags(flags, 0);
        require(buffer || size == 0, "fi_eq_write got no buffer");
        const auto* bytes = static_cast<const std::byte*>(buffer);
        Eq::from(handle).events.push({.type = type, .data = {bytes, bytes + size}});
        return static_cast<ssize_t>(size);
    });
}

ssize_t wait_and_read(fid_eq* handle, uint32_t* type, void* buffer, size_t size, int timeout,
                      uint64_t flags) {
    const Eq& eq = Eq::from(handle);
    if (eq.wait_object == FI_WAIT_NONE) return -FI_EINVAL;
    const TimePoint deadline = deadline_after(timeout);
    for (bool signalled = false;; signalled = !wait_readable(eq.events.fd(), deadline)) {
        const ssize_t result = read(handle, type, buffer, size, flags);
        if (result != -FI_EAGAIN || signalled || now() >= deadline) return result;
    }
}

const char* describe_error(fid_eq* handle, int error, const void*, char* buffer, size_t size) {
    const Eq& eq = Eq::from(handle);
    return error_text(error, error == eq.error_code ? eq.error_reason.c_str() : nullptr, buffer, size);
}

int control_eq(fid* handle, int command, void* argument) {
    const Eq& eq = Eq::from(handle);
    return control_wait(command, argument, eq.wait_object, eq.events.fd());
}

fi_ops eq_fid_ops = fid_ops(Eq::close, kUnsupported, control_eq);
fi_ops_eq eq_ops{sizeof(fi_ops_eq), read, read_error, write, wait_and_read, describe_error};

} // namespace

Eq::Eq(Fabric& owner, const fi_eq_attr* attributes, void* context)
    : Object(FI_CLASS_EQ, eq_fid_ops, context),
      fabric(owner),
      wait_object(attributes ? choose_wait_object(attributes->wait_obj) : FI_WAIT_NONE) {
    require(attributes, "fi_eq_open got no attributes");
    require_flags(attributes->flags, FI_WRITE | FI_AFFINITY);
    ops = &eq_ops;
    if (attributes->wait_obj == FI_WAIT_SET) in_wait_set.emplace(attributes->wait_set, fid, events.fd());
}

bool Eq::prepare_to_sleep() {
    refuse_if_inherited();
    require(wait_object != FI_WAIT_NONE, "the event queue has no wait object");
    bool empty = true;
    events.read([&](const Event* event) {
        empty = !event;
        return false;
    });
    return empty;
}

} // namespace ibx::ofi
