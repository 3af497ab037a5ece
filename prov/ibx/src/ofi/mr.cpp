// fi_mr(3). Each object holds one of the domain's Regions, which change only while the workers are stopped.

#include <algorithm>
#include <cstring>

#include "ofi/auth_keys.h"
#include "ofi/endpoint.h"
#include "ofi/later_fields.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kRights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

struct Mr : Object<Mr, fid_mr> {
    Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags, const fid_mr* base_mr = nullptr);

    void before_closing() { close_region(domain->core, *region); }

    const Use<Domain> domain;
    Use<Mr> base; // of a sub-region
    Region* region;
    std::vector<Use<Cntr>> counters;
};

int bind_to_mr(fid* handle, fid* other, uint64_t flags) {
    Mr& mr = Mr::from(handle);
    return guarded([&] {
        mr.refuse_if_inherited();
        require(other, "fi_mr_bind got no object");
        if (other->fclass == FI_CLASS_SEP) return flags ? -FI_EBADFLAGS : 0;
        if (other->fclass == FI_CLASS_EP || other->fclass == FI_CLASS_TX_CTX ||
            other->fclass == FI_CLASS_RX_CTX) {
            require_flags(flags, 0);
            of_domain<Ep>(*mr.domain, other); // the region is open to all of these already
            return 0;
        }
        require(other->fclass == FI_CLASS_CNTR, "a region takes counters and endpoints");
        require(flags == FI_REMOTE_WRITE, "a region's counter counts FI_REMOTE_WRITE", FI_EBADFLAGS);
        require(!mr.domain->core.regions.mode().provider_keys || !(mr.key & Regions::kHasAdapterKey),
                "the adapter serves this region unseen; ask fi_getinfo for FI_RMA_EVENT to count writes",
                FI_EOPNOTSUPP);
        Cntr& cntr = of_domain<Cntr>(*mr.domain, other);
        with_workers_stopped(mr.domain->core, [&] {
            require(std::ranges::count(mr.region->write_counters, &cntr.counter) == 0,
                    "the region has that counter already");
            mr.counters.emplace_back(cntr);
            mr.region->write_counters.push_back(&cntr.counter);
            if (!mr.region->is_known) return;
            // Peers that have learned its key would not report their writes.
            mr.domain->core.regions.end_loan(*mr.region);
            recall_key(mr.domain->core, mr.key);
        });
        return 0;
    });
}

// A raw key is the 8 bytes of the key itself.
int get_raw_key(const Mr& mr, const struct fi_mr_raw_attr* call) {
    require(call && call->base_addr, "fi_mr_raw_attr has nowhere to put the base address");
    require_flags(call->flags, 0);
    *call->base_addr = mr.region->base;
    return copy_out(&mr.key, sizeof mr.key, call->raw_key, call->key_size);
}

int map_raw_key(const struct fi_mr_map_raw* call) {
    require(call && call->key && call->raw_key && call->key_size == sizeof *call->key,
            "fi_mr_map_raw takes the 8 bytes that fi_mr_raw_attr wrote, and a place for the key");
    require_flags(call->flags, 0);
    std::memcpy(call->key, call->raw_key, sizeof *call->key);
    return 0;
}

int control_mr(fid* handle, int command, void* argument) {
    if (command == FI_ENABLE) return 0;
    if (command != FI_GET_RAW_MR) return -FI_ENOSYS;
    return guarded(
        [&] { return get_raw_key(Mr::from(handle), static_cast<struct fi_mr_raw_attr*>(argument)); });
}

fi_ops mr_fid_ops = fid_ops(Mr::close, bind_to_mr, control_mr);

Mr& base_for(const Domain& domain, const fid_mr& handle, const iovec& memory) {
    require(handle.fid.ops == &mr_fid_ops, "base_mr is not a region of ibx");
    Mr& base = of_domain<Mr>(domain, const_cast<fid*>(&handle.fid));
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(memory.iov_base) - reinterpret_cast<uintptr_t>(base.region->start);
    require(offset <= base.region->size && memory.iov_len <= base.region->size - offset,
            "a sub-region must lie within base_mr");
    return base;
}

Mr::Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags, const fid_mr* base_mr)
    : Object(FI_CLASS_MR, mr_fid_ops, attributes.context), domain(owner) {
    require_flags(flags, FI_RMA_EVENT);
    require_flags(attributes.access, kRights | FI_COLLECTIVE);
    require(attributes.iov_count <= 1 && (attributes.mr_iov || attributes.iov_count == 0),
            "a region is one range of memory");
    require(attributes.offset == 0, "a region's offset must be 0");
    const iovec memory = attributes.iov_count > 0 ? *attributes.mr_iov : iovec{};
    require(memory.iov_len <= UINTPTR_MAX - reinterpret_cast<uintptr_t>(memory.iov_base),
            "the region wraps around");
    if (base_mr) base = Use(base_for(owner, *base_mr, memory));

    const AuthKey auth_key =
        read_auth_key(owner.fabric->api_version, attributes.auth_key, attributes.auth_key_size);

    owner.refuse_if_inherited();
    with_workers_stopped(owner.core, [&] {
        region = &owner.core.regions.add(memory.iov_base, memory.iov_len, attributes.access & kRights,
                                         attributes.requested_key, auth_key);
    });
    mem_desc = region->descriptor();
    key = region->key;
}

int register_vector(fid* domain, const iovec* memory, size_t count, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** result, void* context) {
    const fi_mr_attr attributes{memory, count, access, offset, key, context};
    return open_object<Mr>(result, Domain::from(domain), attributes, flags);
}

int register_range(fid* domain, const void* start, size_t size, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, fid_mr** result, void* context) {
    const iovec memory{const_cast<void*>(start), size};
    return register_vector(domain, &memory, 1, access, offset, key, flags, result, context);
}

int register_described(fid* handle, const fi_mr_attr* attributes, uint64_t flags, fid_mr** result) {
    if (!attributes) return -FI_EINVAL;
    // Without FI_HMEM the interface field means nothing, and an older application's struct lacks it.
    Domain& domain = Domain::from(handle);
    const fid_mr* base =
        domain.fabric->api_version >= FI_VERSION(2, 0) ? tail_of(*attributes).base_mr : nullptr;
    return open_object<Mr>(result, domain, *attributes, flags, base);
}

} // namespace

fi_ops_mr mr_ops{sizeof(fi_ops_mr), register_range, register_vector, register_described};

int control_keys(fid*, int command, void* argument) noexcept {
    if (command == FI_UNMAP_KEY) return 0; // mapping holds nothing
    if (command != FI_MAP_RAW_MR) return -FI_ENOSYS;
    return guarded([&] { return map_raw_key(static_cast<struct fi_mr_map_raw*>(argument)); });
}

} // namespace ibx::ofi
