// fi_collective(3). It owns the groups, and plans each collective as one round of sends and receives.

#include <algorithm>

#include "ofi/arguments.h"
#include "ofi/av_set.h"
#include "protocol/atomic_ops.h"
#include "protocol/collective.h"

namespace ibx::ofi {

struct Group : Object<Group, fid_mc> {
    Group(Ep& owner, const AvSet* set, void* context);

    void before_closing() {
        const BiasedLock::AnyThread held(ep->worker->lock);
        ep->groups.erase(this);
        events_.reset();
        ep->eq->events.forget(&fid);
    }

    Peer& peer(size_t rank) const { return ep->peer_at(members[rank]); }

    size_t rank_of(fi_addr_t address) const {
        const size_t rank = std::find(members.begin(), members.end(), address) - members.begin();
        require(rank < members.size(), "that address is not a member of the group");
        return rank;
    }

    const Use<Ep> ep;
    std::vector<fi_addr_t> members;
    size_t own_rank = 0;
    uint64_t tag = 0;

private:
    std::shared_ptr<EventQueue*> events_; // a join that ends after the group has closed finds this gone
};

namespace {

constexpr size_t kMaxShareBytes = size_t{1} << 30; // of one member's share

// Every message of a collective goes by rendezvous, which meets all levels of completion.
constexpr uint64_t kCollectiveFlags =
    FI_COLLECTIVE | FI_SEND | FI_RECV | FI_COMPLETION | FI_MORE | kAllLevels;

fi_ops group_fid_ops = fid_ops(Group::close);

bool can_reduce(uint32_t datatype, uint32_t operation) {
    return operation <= FI_BXOR && atomic_defined(datatype, operation, AtomicForm::plain);
}

size_t share_size(fi_datatype datatype, size_t count) {
    const size_t unit = atomic_size(datatype);
    require(unit > 0, "that datatype is not supported; see fi_query_collective", FI_EOPNOTSUPP);
    require(count <= kMaxShareBytes / unit, "one member's share of a collective is at most 1 GiB",
            FI_EMSGSIZE);
    return count * unit;
}

void exchange_with_all(Collective& collective, const Group& group, const void* share, std::byte* all,
                       size_t size) {
    for (size_t rank = 0; rank < group.members.size(); ++rank) {
        collective.receive(group.peer(rank), size > 0 ? all + rank * size : nullptr, size);
        collective.send(group.peer(rank), share, size);
    }
}

using LastStep = std::function<void()>;

// `plan` posts the messages, and may return something to do when all have arrived.
ssize_t start(fid_ep* handle, fi_addr_t address, uint64_t flags, void* context,
              const std::function<LastStep(Collective&, const Group&)>& plan) {
    return Ep::data_call(handle, [&](Ep& ep) {
        const auto group = ep.groups.find(reinterpret_cast<Group*>(address));
        require(group != ep.groups.end(),
                "that is not a group of this endpoint; use fi_mc_addr after fi_join_collective");
        const bool reports = transmit_flags(ep, flags, kCollectiveFlags) & FI_COMPLETION;

        const auto last_step = std::make_shared<LastStep>();
        const auto report = [&reporter = ep.core->reporter, last_step, reports, context](
                                int error, std::string_view reason) {
            if (!error && *last_step) (*last_step)();
            const CompletionQueue::Entry entry{.op_context = context, .flags = FI_COLLECTIVE};
            CompletionQueue* queue = reporter.transmit_queue;
            if (queue && error) queue->push_error(entry, error, 0, reason);
            if (queue && !error && reports) queue->push(entry);
            if (reporter.counters.send) reporter.counters.send->count(!error);
        };
        Collective::run(
            ep.core->matcher, (*group)->tag,
            [&](Collective& collective) { *last_step = plan(collective, **group); }, report);
    });
}

ssize_t barrier(fid_ep* ep, fi_addr_t address, uint64_t flags, void* context) {
    return start(ep, address, flags, context, [](Collective& collective, const Group& group) {
        exchange_with_all(collective, group, nullptr, nullptr, 0);
        return nullptr;
    });
}

ssize_t broadcast(fid_ep* ep, void* buffer, size_t count, void*, fi_addr_t address, fi_addr_t root,
                  fi_datatype datatype, uint64_t flags, void* context) {
    return start(ep, address, flags, context, [&](Collective& collective, const Group& group) {
        const size_t size = share_size(datatype, count), root_rank = group.rank_of(root);
        check_memory(buffer, size);
        if (root_rank != group.own_rank) collective.receive(group.peer(root_rank), buffer, size);
        for (size_t rank = 0; root_rank == group.own_rank && rank < group.members.size(); ++rank) {
            if (rank != root_rank) collective.send(group.peer(rank), buffer, size);
        }
        return nullptr;
    });
}

ssize_t scatter(fid_ep* ep, const void* all, size_t count, void*, void* share, void*, fi_addr_t address,
                fi_addr_t root, fi_datatype datatype, uint64_t flags, void* context) {
    return start(ep, address, flags, context, [&](Collective& collective, const Group& group) {
        const size_t size = share_size(datatype, count), root_rank = group.rank_of(root);
        check_memory(share, size);
        if (root_rank == group.own_rank) check_memory(all, size);
        collective.receive(group.peer(root_rank), share, size);
        for (size_t rank = 0; root_rank == group.own_rank && rank < group.members.size(); ++rank) {
            collective.send(group.peer(rank), static_cast<const std::byte*>(all) + rank * size, size);
        }
        return nullptr;
    });
}

ssize_t gather_to_all(fid_ep* ep, const void* share, size_t count, void*, void* all, void*, fi_addr_t address,
                      fi_datatype datatype, uint64_t flags, void* context) {
    return start(ep, address, flags, context, [&](Collective& collective, const Group& group) {
        const size_t size = share_size(datatype, count);
        check_memory(share, size);
        check_memory(all, size);
        exchange_with_all(collective, group, share, static_cast<std::byte*>(all), size);
        return nullptr;
    });
}

// Every member reduces in the order of rank, so all get the same rounding.
ssize_t reduce_to_all(fid_ep* ep, const void* share, size_t count, void*, void* result, void*,
                      fi_addr_t address, fi_datatype datatype, fi_op operation, uint64_t flags,
                      void* context) {
    return start(ep, address, flags, context, [&](Collective& collective, const Group& group) {
        require(can_reduce(datatype, operation), "that reduction is not supported; see fi_query_collective",
                FI_EOPNOTSUPP);
        const size_t size = share_size(datatype, count), members = group.members.size();
        check_memory(share, size);
        check_memory(result, size);
        std::byte* all = collective.scratch(members * size);
        exchange_with_all(collective, group, share, all, size);
        return [=] {
            for (size_t rank = 1; rank < members; ++rank)
                apply_atomic(datatype, operation, all, size, all + rank * size, nullptr, nullptr);
            copy_payload(result, all, size);
        };
    });
}

} // namespace

// Members agree on the tag with no traffic: it comes from their names, and from how often they have joined.
Group::Group(Ep& owner, const AvSet* set, void* context)
    : Object(FI_CLASS_MC, group_fid_ops, context), ep(owner) {
    const Turn turn(owner);
    const BiasedLock::AnyThread held(owner.worker->lock);
    require(owner.enabled, "call fi_enable first", FI_EOPBADSTATE);
    require(owner.caps & FI_COLLECTIVE, "the endpoint lacks FI_COLLECTIVE; ask for it in fi_getinfo",
            FI_EOPNOTSUPP);
    events_ = std::make_shared<EventQueue*>(&owner.event_queue());
    require(set && &*set->av == &*owner.av, "a group's set must be of the endpoint's address vector");
    if (set->members().size() > kMostMembers)
        fail(FI_EINVAL, "a group has at most ", kMostMembers, " members");
    members.assign(set->members().begin(), set->members().end());
    own_rank = rank_of(owner.av->table.find(owner.core->peers.name));
    for (size_t rank = 0; rank < members.size(); ++rank) {
        const Address& name = peer(rank).name;
        constexpr uint64_t kFnvPrime = 0x100000001b3;
        for (const uint8_t byte : name.ip()) tag = (tag ^ byte) * kFnvPrime;
        tag = (tag ^ name.port()) * kFnvPrime;
    }
    tag = (tag + owner.joins[tag]++) | uint64_t{1} << 63;
    fi_addr = reinterpret_cast<fi_addr_t>(this);

    const auto announce = [if_open = std::weak_ptr(events_), entry = fi_eq_entry{&fid, context}](
                              int error, std::string_view reason) {
        const std::shared_ptr<EventQueue*> events = if_open.lock();
        if (!events) return;
        guarded([&] {
            const auto bytes = std::as_bytes(std::span(&entry, error ? 0 : 1));
            (*events)->push({.type = FI_JOIN_COMPLETE,
                             .subject = entry.fid,
                             .data = {bytes.begin(), bytes.end()},
                             .error = error,
                             .reason = std::string(reason),
                             .context = entry.context});
        });
    };
    owner.groups.insert(this);
    try {
        Collective::run(
            owner.core->matcher, tag,
            [&](Collective& collective) { exchange_with_all(collective, *this, nullptr, nullptr, 0); },
            announce);
    } catch (...) {
        owner.groups.erase(this);
        throw;
    }
}

int join_group(fid_ep* ep, const void* address, uint64_t flags, fid_mc** result, void* context) noexcept {
    if (!(flags & FI_COLLECTIVE)) return -FI_ENOSYS; // multicast
    // Every member both sends and receives.
    if (flags != FI_COLLECTIVE && flags != (FI_COLLECTIVE | FI_SEND | FI_RECV)) return -FI_EBADFLAGS;
    if (!address) return -FI_EINVAL;
    const auto* set = static_cast<const AvSet*>(static_cast<const fi_collective_addr*>(address)->set);
    return open_object<Group>(result, Ep::from(ep), set, context);
}

int query_collective(fid_domain*, fi_collective_op collective, fi_collective_attr* attributes,
                     uint64_t flags) noexcept {
    if (!attributes || attributes->mode != 0) return -FI_EINVAL;
    if (flags) return -FI_EBADFLAGS;
    const size_t unit = atomic_size(attributes->datatype);
    const bool moves_data =
        collective == FI_BROADCAST || collective == FI_SCATTER || collective == FI_ALLGATHER;
    if (collective != FI_BARRIER && collective != FI_ALLREDUCE && !moves_data) return -FI_ENOSYS;
    if (moves_data && unit == 0) return -FI_EOPNOTSUPP;
    if (collective == FI_ALLREDUCE && !can_reduce(attributes->datatype, attributes->op))
        return -FI_EOPNOTSUPP;
    attributes->datatype_attr = {unit ? kMaxShareBytes / unit : 0, unit};
    attributes->max_members = kMostMembers;
    return 0;
}

fi_ops_collective collective_ops{
    .size = sizeof(fi_ops_collective),
    .barrier =
        [](fid_ep* ep, fi_addr_t address, void* context) {
            return barrier(ep, address, Ep::from(ep).transmit.op_flags & FI_COMPLETION, context);
        },
    .broadcast = broadcast,
    .alltoall = kUnsupported,
    .allreduce = reduce_to_all,
    .allgather = gather_to_all,
    .reduce_scatter = kUnsupported,
    .reduce = kUnsupported,
    .scatter = scatter,
    .gather = kUnsupported,
    .msg = kUnsupported,
    .barrier2 = barrier,
};

} // namespace ibx::ofi
