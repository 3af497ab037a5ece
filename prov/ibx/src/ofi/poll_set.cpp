// fi_poll(3). One poll of a worker serves all of a set's queues and counters that live there.

#include "ofi/counter.h"

namespace ibx::ofi {
namespace {

// Either a queue or a counter.
struct PollMember : Hook<> {
    bool has_changed() {
        if (cq) return !cq->queue.empty();
        return cntr->has_changed_since(values_polled);
    }
    Resident& resident() const { return cq ? static_cast<Resident&>(*cq) : *cntr; }
    void* context() const { return cq ? cq->fid.context : cntr->fid.context; }

    Use<Cq> cq;
    Use<Cntr> cntr;
    Cntr::Values values_polled{};
};

struct PollSet : Object<PollSet, fid_poll> {
    explicit PollSet(Domain& owner);

    static int call(fid_poll* handle, auto body) noexcept {
        return caught([&] {
            PollSet& set = from(handle);
            set.refuse_if_inherited();
            const std::lock_guard lock(set.mutex);
            return body(set);
        });
    }

    const Use<Domain> domain;
    std::mutex mutex;             // taken before any Turn
    List<PollMember> round_robin; // the next to be looked at is first, so that a short array starves none
    std::unordered_map<const struct fid*, PollMember> members;
};

int poll(fid_poll* handle, void** contexts, int count) {
    return PollSet::call(handle, [&](PollSet& set) {
        require(contexts || count <= 0, "fi_poll got no array");
        WorkerPool& pool = set.domain->workers;
        std::array<Worker*, kMostWorkers> polled;
        auto polled_end = polled.begin();
        // Only at the first call for each worker.
        const auto progress = [&](Worker& worker) {
            if (std::find(polled.begin(), polled_end, &worker) != polled_end) return;
            *polled_end++ = &worker;
            worker.for_team([](Worker& each) { each.poll(); });
        };
        int found = 0;
        for (size_t left = set.members.size(); left > 0 && found < count; --left) {
            PollMember& member = set.round_robin.front();
            set.round_robin.move_to_back(member);
            const Turn turn(member.resident());
            Worker& worker = *member.resident().worker;
            const BiasedLock::Owner held(worker.lock);
            progress(worker);
            if (member.has_changed()) contexts[found++] = member.context();
        }
        if (polled_end == polled.begin()) {
            const Turn turn{Resident(pool)};
            const BiasedLock::Owner held(pool.first().lock);
            progress(pool.first());
        }
        for (auto worker = polled.begin(); worker != polled_end; ++worker) pool.after_poll(**worker);
        return found;
    });
}

int add(fid_poll* handle, fid* object, uint64_t flags) {
    return PollSet::call(handle, [&](PollSet& set) {
        require_flags(flags, 0);
        require(object && (object->fclass == FI_CLASS_CQ || object->fclass == FI_CLASS_CNTR),
                "a poll set takes completion queues and counters");
        require(!set.members.contains(object), "the object is in the poll set already", FI_EALREADY);
        const bool is_queue = object->fclass == FI_CLASS_CQ;
        Use<Cq> cq = is_queue ? Use(of_domain<Cq>(*set.domain, object)) : Use<Cq>();
        Use<Cntr> cntr = is_queue ? Use<Cntr>() : Use(of_domain<Cntr>(*set.domain, object));
        PollMember& member = set.members[object];
        member.cq = std::move(cq);
        member.cntr = std::move(cntr);
        set.round_robin.push_back(member);
    });
}

int remove(fid_poll* handle, fid* object, uint64_t flags) {
    return PollSet::call(handle, [&](PollSet& set) {
        require_flags(flags, 0);
        require(set.members.erase(object) > 0, "the object is not in the poll set");
    });
}

fi_ops poll_fid_ops = fid_ops(PollSet::close);
fi_ops_poll poll_ops{sizeof(fi_ops_poll), poll, add, remove};

PollSet::PollSet(Domain& owner) : Object(FI_CLASS_POLL, poll_fid_ops, nullptr), domain(owner) {
    ops = &poll_ops;
}

} // namespace

int open_poll_set(fid_domain* domain, fi_poll_attr* attributes, fid_poll** result) noexcept {
    if (attributes && attributes->flags) return -FI_EBADFLAGS;
    return open_object<PollSet>(result, Domain::from(domain));
}

} // namespace ibx::ofi
