#include "ofi/av_set.h"

#include <algorithm>

namespace ibx::ofi {
namespace {

bool contains(const AvSet& set, fi_addr_t address) {
    return std::find(set.members.begin(), set.members.end(), address) != set.members.end();
}

int combine(fid_av_set* handle, const fid_av_set* other_handle, auto change) {
    AvSet& set = AvSet::from(handle);
    return controlled(set.av->domain->engine.lock, [&] {
        const auto* other = static_cast<const AvSet*>(other_handle);
        require(other && other != &set && &*other->av == &*set.av,
                "that takes two sets of one address vector");
        change(set, *other);
        return 0;
    });
}

int unite(fid_av_set* handle, const fid_av_set* other_handle) {
    return combine(handle, other_handle, [](AvSet& set, const AvSet& other) {
        for (const fi_addr_t address : other.members) {
            if (!contains(set, address)) set.members.push_back(address);
        }
    });
}

template <bool in_other>
int remove_those(fid_av_set* handle, const fid_av_set* other_handle) {
    return combine(handle, other_handle, [](AvSet& set, const AvSet& other) {
        std::erase_if(set.members, [&](fi_addr_t address) { return contains(other, address) == in_other; });
    });
}

int insert(fid_av_set* handle, fi_addr_t address) {
    AvSet& set = AvSet::from(handle);
    return controlled(set.av->domain->engine.lock, [&] {
        require(set.av->table.at(address) && !contains(set, address),
                "the address is in the set already, or not in its vector");
        set.members.push_back(address);
        return 0;
    });
}

int remove(fid_av_set* handle, fi_addr_t address) {
    AvSet& set = AvSet::from(handle);
    return controlled(set.av->domain->engine.lock,
                      [&] { return std::erase(set.members, address) > 0 ? 0 : -FI_EINVAL; });
}

// A join needs only the set, so this address is never looked at again.
int get_address(fid_av_set* handle, fi_addr_t* address) {
    if (!address) return -FI_EINVAL;
    *address = reinterpret_cast<fi_addr_t>(handle);
    return 0;
}

fi_ops set_fid_ops = fid_ops(AvSet::close);
fi_ops_av_set set_ops{
    sizeof(fi_ops_av_set), unite, remove_those<false>, remove_those<true>, insert, remove, get_address};

} // namespace

AvSet::AvSet(Av& owner, const fi_av_set_attr& attributes, void* context)
    : Object(FI_CLASS_AV_SET, set_fid_ops, context), av(owner) {
    require(attributes.comm_key_size == 0, "communication keys are not supported", FI_ENOSYS);
    require(!(attributes.flags & FI_UNIVERSE), "FI_UNIVERSE is not supported; give a range", FI_EBADFLAGS);
    ops = &set_ops;
    if (attributes.start_addr == FI_ADDR_NOTAVAIL) return;

    const BiasedLock::Visitor held(owner.domain->engine.lock);
    require(attributes.stride > 0 && owner.table.at(attributes.end_addr),
            "the range needs a stride, and an end in the vector");
    for (fi_addr_t address = attributes.start_addr; address <= attributes.end_addr;
         address += std::min(attributes.stride, attributes.end_addr + 1)) {
        if (owner.table.at(address)) members.push_back(address);
    }
}

int open_av_set(fid_av* av, fi_av_set_attr* attributes, fid_av_set** result, void* context) noexcept {
    return attributes ? open_object<AvSet>(result, Av::from(av), *attributes, context) : -FI_EINVAL;
}

} // namespace ibx::ofi
