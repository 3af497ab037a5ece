#include "ofi/poll_set.h"

#include "ofi/counter.h"
#include "ofi/cq.h"

namespace ibx::ofi {
namespace {

struct PollSet : Object<PollSet, fid_poll> {
    explicit PollSet(Domain& owner);

    const Use<Domain> domain;
    std::vector<Use<Cq>> queues;
    std::vector<Use<Cntr>> counters;
};

int poll(fid_poll* handle, void** contexts, int count) {
    PollSet& set = PollSet::from(handle);
    return locked(set.domain->engine.lock, [&] {
        require(contexts || count <= 0, "fi_poll got no array");
        set.domain->engine.poll();
        int found = 0;
        for (const Use<Cq>& cq : set.queues) {
            if (found < count && !cq->queue.empty()) contexts[found++] = cq->fid.context;
        }
        for (const Use<Cntr>& cntr : set.counters) {
            if (found < count && cntr->take_change()) contexts[found++] = cntr->fid.context;
        }
        return found;
    });
}

int add(fid_poll* handle, fid* member, uint64_t flags) {
    PollSet& set = PollSet::from(handle);
    return locked(set.domain->engine.lock, [&] {
        require_flags(flags, 0);
        require(member && (member->fclass == FI_CLASS_CQ || member->fclass == FI_CLASS_CNTR),
                "a poll set takes completion queues and counters");
        if (member->fclass == FI_CLASS_CQ) {
            set.queues.emplace_back(of_domain<Cq>(*set.domain, member));
        } else {
            set.counters.emplace_back(of_domain<Cntr>(*set.domain, member));
        }
        return 0;
    });
}

int remove(fid_poll* handle, fid* member, uint64_t) {
    PollSet& set = PollSet::from(handle);
    return locked(set.domain->engine.lock, [&] {
        const auto is_member = [member](const auto& use) { return &use->fid == member; };
        return std::erase_if(set.queues, is_member) + std::erase_if(set.counters, is_member) > 0 ? 0
                                                                                                 : -FI_EINVAL;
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
