#include "ofi/av_set.h"

#include <algorithm>

namespace ibx::ofi {
namespace {

// Those of the collectives that ibx has.
constexpr uint64_t kCollectiveSets =
    FI_BARRIER_SET | FI_BROADCAST_SET | FI_ALLREDUCE_SET | FI_ALLGATHER_SET | FI_SCATTER_SET;

int combine(fid_av_set* handle, const fid_av_set* other_handle, auto change) {
    return AvSet::changing_call(handle, [&](AvSet& set) {
        const auto* other = static_cast<const AvSet*>(other_handle);
        require(other && &*other->av == &*set.av, "that takes two sets of one address vector");
        change(set, *other);
    });
}

int unite(fid_av_set* handle, const fid_av_set* other_handle) {
    return combine(handle, other_handle, [](AvSet& set, const AvSet& other) {
        for (const fi_addr_t address : other.members()) set.append(address);
    });
}

int intersect(fid_av_set* handle, const fid_av_set* other_handle) {
    return combine(handle, other_handle, [](AvSet& set, const AvSet& other) {
        for (auto next = set.members().begin(); next != set.members().end();) {
            if (const fi_addr_t address = *next++; !other.contains(address)) set.remove(address);
        }
    });
}

int subtract(fid_av_set* handle, const fid_av_set* other_handle) {
    return combine(handle, other_handle, [](AvSet& set, const AvSet& other) {
        for (auto next = other.members().begin(); next != other.members().end();) set.remove(*next++);
    });
}

int insert(fid_av_set* handle, fi_addr_t address) {
    return AvSet::changing_call(handle, [&](AvSet& set) {
        require(set.av->table.at(address) && set.append(address),
                "the address is in the set already, or not in its vector");
    });
}

int remove(fid_av_set* handle, fi_addr_t address) {
    return AvSet::changing_call(handle, [&](AvSet& set) { return set.remove(address) ? 0 : -FI_EINVAL; });
}

// A join needs only the set, so this address is never looked at again.
int get_address(fid_av_set* handle, fi_addr_t* address) {
    if (!address) return -FI_EINVAL;
    *address = reinterpret_cast<fi_addr_t>(handle);
    return 0;
}

fi_ops set_fid_ops = fid_ops(AvSet::close);
fi_ops_av_set set_ops{sizeof(fi_ops_av_set), unite, intersect, subtract, insert, remove, get_address};

} // namespace

AvSet::AvSet(Av& owner, const fi_av_set_attr& attributes, void* context)
    : Object(FI_CLASS_AV_SET, set_fid_ops, context), av(owner) {
    require(attributes.comm_key_size == 0, "communication keys are not supported", FI_ENOSYS);
    require_flags(attributes.flags, FI_UNIVERSE | kCollectiveSets);
    ops = &set_ops;

    const BiasedLock::AnyThread held(owner.domain->workers.first().lock);
    const auto append_range = [&](fi_addr_t first, fi_addr_t last, uint64_t stride) {
        const fi_addr_t end = owner.table.end();
        for (fi_addr_t address = first; address <= last && address < end; address += std::min(stride, end)) {
            if (owner.table.at(address)) append(address);
        }
    };
    if (attributes.flags & FI_UNIVERSE) {
        append_range(0, owner.table.end(), 1);
    } else if (attributes.start_addr != FI_ADDR_NOTAVAIL || attributes.end_addr != FI_ADDR_NOTAVAIL) {
        require(attributes.start_addr != FI_ADDR_NOTAVAIL && attributes.end_addr != FI_ADDR_NOTAVAIL &&
                    attributes.stride > 0,
                "a range needs a start, an end and a stride; for an empty set, make both FI_ADDR_NOTAVAIL");
        append_range(attributes.start_addr, attributes.end_addr, attributes.stride);
    }
}

bool AvSet::append(fi_addr_t address) {
    std::list<fi_addr_t> node{address};
    if (!places_.emplace(address, node.begin()).second) return false;
    members_.splice(members_.end(), node);
    return true;
}

bool AvSet::remove(fi_addr_t address) {
    const auto place = places_.extract(address);
    if (place) members_.erase(place.mapped());
    return bool(place);
}

} // namespace ibx::ofi
