#include "ofi/wait_set.h"

#include <poll.h>

#include <algorithm>
#include <set>

#include "ofi/counter.h"

namespace ibx::ofi {

struct WaitSet : Object<WaitSet, fid_wait> {
    WaitSet(Fabric& owner, const fi_wait_attr& attributes);

    const Use<Fabric> fabric;
    const fi_wait_obj wait_object;
    const FdSet fds;
    std::mutex mutex; // for the members, and taken before any of their locks
    std::unordered_set<struct fid*> members;
    Listed<WaitSet> listed{*this};
};

namespace {

// There is one descriptor, and it never changes.
int list_descriptor(fi_wait_pollfd& list, int fd) {
    list.change_index = 1;
    if (std::exchange(list.nfds, 1) == 0) return -FI_ETOOSMALL;
    if (!list.fd) return -FI_EINVAL;
    *list.fd = {.fd = fd, .events = POLLIN};
    return 0;
}

// The queues and counters that the objects stand for. No member leaves its wait set while this lasts.
class Watched {
public:
    explicit Watched(std::span<fid* const> listed) {
        std::set<WaitSet*> sets; // so all threads lock them in one order
        for (fid* object : listed) {
            require(object, "fi_trywait got a null object");
            if (object->fclass == FI_CLASS_WAIT) {
                sets.insert(&WaitSet::from(object));
            } else {
                objects_.push_back(object);
            }
        }
        for (WaitSet* set : sets) {
            set->refuse_if_inherited();
            locks_.emplace_back(set->mutex);
            objects_.insert(objects_.end(), set->members.begin(), set->members.end());
        }
    }

    bool prepare_to_sleep() {
        if (!std::ranges::all_of(objects_, [this](fid* object) { return prepare(object); })) return false;
        for (WorkerPool* pool : pools_) pool->before_sleep(workers_);
        return true;
    }

private:
    bool prepare(fid* object) {
        if (object->fclass == FI_CLASS_CQ) return prepare_resident(Cq::from(object));
        if (object->fclass == FI_CLASS_CNTR) return prepare_resident(Cntr::from(object));
        require(object->fclass == FI_CLASS_EQ, "fi_trywait takes queues, counters and wait sets");
        return Eq::from(object).prepare_to_sleep();
    }
    template <typename QueueOrCounter>
    bool prepare_resident(QueueOrCounter& resident) {
        if (!resident.prepare_to_sleep()) return false;
        if (resident.pool.serialised) return true; // it has no other worker
        pools_.insert(&resident.pool);
        workers_.push_back(&resident.likely_worker());
        return true;
    }

    std::vector<std::unique_lock<std::mutex>> locks_;
    std::vector<fid*> objects_;
    std::set<WorkerPool*> pools_;
    std::vector<const Worker*> workers_;
};

// As with fi_cntr_wait, a signal does not end it.
int wait(fid_wait* handle, int timeout) {
    const TimePoint deadline = deadline_after(timeout);
    for (fid* set = &handle->fid;; wait_readable(WaitSet::from(set).fds.fd(), deadline)) {
        if (const int result = try_wait(nullptr, &set, 1)) return result == -FI_EAGAIN ? 0 : result;
        if (now() >= deadline) return -FI_ETIMEDOUT;
    }
}

int control_set(fid* handle, int command, void* argument) {
    const WaitSet& set = WaitSet::from(handle);
    return control_wait(command, argument, set.wait_object, set.fds.fd());
}

WaitSet& open_set(fid_wait* handle) {
    WaitSet* set = Listed<WaitSet>::find(handle);
    require(set, "FI_WAIT_SET needs an open wait set of ibx in wait_set");
    return *set;
}

fi_ops wait_fid_ops = fid_ops(WaitSet::close, kUnsupported, control_set);
fi_ops_wait wait_ops{sizeof(fi_ops_wait), wait};

} // namespace

fi_wait_obj choose_wait_object(fi_wait_obj asked) {
    if (asked == FI_WAIT_NONE || asked == FI_WAIT_POLLFD) return asked;
    require(asked == FI_WAIT_UNSPEC || asked == FI_WAIT_FD || asked == FI_WAIT_YIELD || asked == FI_WAIT_SET,
            "that wait object is not supported; use FI_WAIT_FD or FI_WAIT_UNSPEC", FI_ENOSYS);
    return FI_WAIT_FD;
}

int control_wait(int command, void* argument, fi_wait_obj kind, int fd) {
    if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
    if (!argument) return -FI_EINVAL;
    if (command == FI_GETWAITOBJ) {
        *static_cast<fi_wait_obj*>(argument) = kind;
        return 0;
    }
    if (kind == FI_WAIT_NONE) return -FI_ENODATA;
    if (kind == FI_WAIT_POLLFD) return list_descriptor(*static_cast<fi_wait_pollfd*>(argument), fd);
    *static_cast<int*>(argument) = fd;
    return 0;
}

WaitSet::WaitSet(Fabric& owner, const fi_wait_attr& attributes)
    : Object(FI_CLASS_WAIT, wait_fid_ops, nullptr),
      fabric(owner),
      wait_object(choose_wait_object(attributes.wait_obj)) {
    require(wait_object != FI_WAIT_NONE && attributes.wait_obj != FI_WAIT_SET,
            "a wait set needs a wait object of its own");
    require_flags(attributes.flags, 0);
    ops = &wait_ops;
}

WaitSetMember::WaitSetMember(fid_wait* set, fid& object, int fd)
    : set_(open_set(set)), object_(object), fd_(fd) {
    const std::lock_guard lock(set_->mutex);
    set_->members.insert(&object);
    try {
        set_->fds.add(fd);
    } catch (...) {
        set_->members.erase(&object);
        throw;
    }
}

WaitSetMember::~WaitSetMember() {
    const std::lock_guard lock(set_->mutex);
    set_->fds.remove(fd_);
    set_->members.erase(&object_);
}

int open_wait_set(fid_fabric* fabric, fi_wait_attr* attributes, fid_wait** result) noexcept {
    return attributes ? open_object<WaitSet>(result, Fabric::from(fabric), *attributes) : -FI_EINVAL;
}

int try_wait(fid_fabric*, fid** objects, int count) noexcept {
    return guarded([&] {
        require(objects || count == 0, "fi_trywait got no objects");
        return Watched({objects, size_t(std::max(count, 0))}).prepare_to_sleep() ? 0 : -FI_EAGAIN;
    });
}

} // namespace ibx::ofi
