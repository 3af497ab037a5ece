#pragma once

#include <optional>

#include "ofi/object.h"

namespace ibx::ofi {

struct WaitSet;

// The place of a queue or a counter in a wait set. It must be the last field, as the set uses the others.
class WaitSetMember {
public:
    // `fd` must become readable at the object's next news.
    WaitSetMember(fid_wait* set, fid& object, int fd);
    WaitSetMember(const WaitSetMember&) = delete;
    ~WaitSetMember();

private:
    const Use<WaitSet> set_;
    fid& object_;
    const int fd_;
};

int open_wait_set(fid_fabric* fabric, fi_wait_attr* attributes, fid_wait** result) noexcept;

// fi_trywait(), for wait sets and for all that they hold.
int try_wait(fid_fabric* fabric, fid** objects, int count) noexcept;

} // namespace ibx::ofi
