// fi_mr(3). Each object holds one of the domain's Regions, which change only while the workers are stopped.

#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>

#include "ofi/auth_keys.h"
#include "ofi/endpoint.h"
#include "ofi/later_fields.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kRights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

constexpr char kHasOnlyDescriptor[] =
    "too many regions of GPU memory were open, so peers cannot reach this one; ask for a key other than 0";

struct Mr : Object<Mr, fid_mr> {
    Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags, const fid_mr* base_mr = nullptr);

    void before_closing();

    const Use<Domain> domain;
    Use<Mr> base;   // of a sub-region
    Region* region; // null for GPU memory that got only a descriptor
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
        const Regions& regions = mr.domain->core.regions;
        require(mr.region, kHasOnlyDescriptor, FI_EOPNOTSUPP);
        require(
            !regions.has_adapter_key(*mr.region) && (!mr.region->is_of_device() || !regions.mode().one_sided),
            "the adapter serves this region unseen; ask fi_getinfo for FI_RMA_EVENT to count writes",
            FI_EOPNOTSUPP);
        Cntr& cntr = of_domain<Cntr>(*mr.domain, other);
        with_workers_stopped(mr.domain->core, [&] {
            require(std::ranges::count(mr.region->write_counters, &cntr.counter) == 0,
                    "the region has that counter already");
            require(mr.region->holders == 1,
                    "registrations of the same GPU memory share this region; ask for a key other than 0",
                    FI_EOPNOTSUPP);
            mr.domain->core.regions.stop_sharing(*mr.region);
            mr.counters.emplace_back(cntr);
            mr.region->write_counters.push_back(&cntr.counter);
            if (!mr.region->is_known) return;
            // Peers that have learned its key would not report their writes.
            mr.domain->core.regions.end_loan(*mr.region);
            recall_key(mr.domain->core, mr.region->key);
        });
        return 0;
    });
}

// A raw key is the 8 bytes of the key itself.
int get_raw_key(const Mr& mr, const struct fi_mr_raw_attr* call) {
    require(call && call->base_addr, "fi_mr_raw_attr has nowhere to put the base address");
    require_flags(call->flags, 0);
    require(mr.region, kHasOnlyDescriptor, FI_ENOKEY);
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
    require(base.region && base.region->place != Place::dmabuf,
            "base_mr cannot have sub-regions; register the range itself", FI_EOPNOTSUPP);
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(memory.iov_base) - reinterpret_cast<uintptr_t>(base.region->start);
    require(offset <= base.region->size && memory.iov_len <= base.region->size - offset,
            "a sub-region must lie within base_mr");
    return base;
}

iovec memory_of(const fi_mr_attr& attributes, const Dmabuf* dmabuf) {
    if (!dmabuf) return attributes.iov_count > 0 ? *attributes.mr_iov : iovec{};
    struct stat file {};
    require(fstat(dmabuf->fd, &file) == 0, "the dmabuf's descriptor is not open");
    const auto size = uint64_t(file.st_size);
    if (dmabuf->length == 0 || dmabuf->offset > size || dmabuf->length > size - dmabuf->offset) {
        fail(FI_EINVAL, "the region is empty, or does not lie within the ", size,
             " bytes of its dmabuf; check the descriptor, the offset and the length");
    }
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(dmabuf->base_address) + dmabuf->offset),
            dmabuf->length};
}

// The driver is asked whatever `iface` says, since that may be missing, and also covers pinned host memory.
std::optional<gpu::Range> range_on_gpu(const iovec& memory, const Dmabuf* dmabuf) {
    const gpu::Range range{static_cast<std::byte*>(memory.iov_base), memory.iov_len,
                           memory.iov_len > 0 ? gpu::find(memory.iov_base) : std::nullopt,
                           dmabuf ? dmabuf->fd : -1, dmabuf ? dmabuf->offset : 0};
    return range.allocation || dmabuf ? std::optional(range) : std::nullopt;
}

bool cpu_would_fault_at(void* address) {
    std::byte byte{};
    const iovec to{&byte, 1}, from{address, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

// All workers are stopped.
bool is_serving_key_0(ibx::Domain& domain) {
    for (Worker& worker : domain.workers) {
        for (const Operation& service : worker.operations.serving) {
            if (std::ranges::count(service.targets, 0U, &Target::key) > 0) return true;
        }
    }
    return false;
}

Mr::Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags, const fid_mr* base_mr)
    : Object(FI_CLASS_MR, mr_fid_ops, attributes.context), domain(owner) {
    const bool has_gpus = owner.core.regions.mode().has_gpus;
    const bool has_dmabuf = has_gpus && owner.fabric->api_version >= FI_VERSION(1, 20);
    require_flags(flags, FI_RMA_EVENT | (has_gpus ? FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC : 0) |
                             (has_dmabuf ? kMrDmabuf : 0));
    // Without FI_HMEM the interface field means nothing, and an older application's struct lacks it.
    require(!has_gpus || attributes.iface == FI_HMEM_SYSTEM || attributes.iface == FI_HMEM_CUDA,
            "ibx serves only FI_HMEM_SYSTEM and FI_HMEM_CUDA", FI_EOPNOTSUPP);
    require_flags(attributes.access, kRights | FI_COLLECTIVE);
    require(attributes.iov_count <= 1 && (attributes.mr_iov || attributes.iov_count == 0),
            "a region is one range of memory");
    require(attributes.offset == 0, "a region's offset must be 0");
    require(!(flags & kMrDmabuf) || attributes.iov_count == 1, "FI_MR_DMABUF needs one dmabuf");
    const Dmabuf* dmabuf = flags & kMrDmabuf ? reinterpret_cast<const Dmabuf*>(attributes.mr_iov) : nullptr;
    const iovec memory = memory_of(attributes, dmabuf);
    require(memory.iov_len <= UINTPTR_MAX - reinterpret_cast<uintptr_t>(memory.iov_base),
            "the region wraps around");
    if (base_mr) base = Use(base_for(owner, *base_mr, memory));

    const AuthKey auth_key =
        read_auth_key(owner.fabric->api_version, attributes.auth_key, attributes.auth_key_size);

    owner.refuse_if_inherited();
    const std::optional<gpu::Range> on_gpu = has_gpus ? range_on_gpu(memory, dmabuf) : std::nullopt;
    require(
        !has_gpus || on_gpu || attributes.iface != FI_HMEM_CUDA || memory.iov_len == 0 ||
            !cpu_would_fault_at(memory.iov_base),
        "the CUDA driver knows no memory at the region's start; allocate and map it before registering it");
    with_workers_stopped(owner.core, [&] {
        Regions& regions = owner.core.regions;
        const uint64_t rights = attributes.access & kRights;
        const bool wants_key_0 =
            attributes.requested_key == 0 && (rights & (FI_REMOTE_READ | FI_REMOTE_WRITE));
        if (has_gpus && !on_gpu && wants_key_0 && !is_serving_key_0(owner.core)) regions.move_off_key_0();
        region = on_gpu ? regions.add_on_gpu(*on_gpu, rights, attributes.requested_key, auth_key)
                        : &regions.add(memory.iov_base, memory.iov_len, rights, attributes.requested_key,
                                       auth_key);
        key = region ? region->key : FI_KEY_NOTAVAIL;
    });
    mem_desc = region ? region->descriptor() : reinterpret_cast<void*>(UINTPTR_MAX);
}

void Mr::before_closing() {
    if (!region) return;
    bool is_last = true;
    const auto let_go = [&] { is_last = domain->core.regions.let_go(*region); };
    if (region->place == Place::gpu) with_workers_stopped(domain->core, std::cref(let_go));
    if (is_last) close_region(domain->core, *region);
}

int register_vector(fid* domain, const iovec* memory, size_t count, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** result, void* context) {
    if (flags & kMrDmabuf) return -FI_EBADFLAGS; // only fi_mr_regattr can describe one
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
