#include "ofi/mr.h"

#include "ofi/auth_keys.h"
#include "ofi/counter.h"
#include "protocol/rma.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kRights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

struct Mr : Object<Mr, fid_mr> {
    Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags);

    // Once this returns, no peer can reach the memory.
    void before_closing() {
        Engine& engine = domain->engine;
        {
            const BiasedLock::Visitor held(engine.lock);
            if (engine.serving.empty()) return engine.regions.remove(*region);
        }
        Countdown patience(engine.settings.close_timeout);
        while (region) {
            engine.nap(now() + std::chrono::microseconds(100), [&] {
                if (revoke(engine, *region, patience.expired()))
                    engine.regions.remove(*std::exchange(region, nullptr));
                return !region;
            });
        }
    }

    const Use<Domain> domain;
    Region* region;
    std::vector<Use<Cntr>> counters;
};

int bind_to_mr(fid* handle, fid* other, uint64_t flags) {
    Mr& mr = Mr::from(handle);
    return controlled(mr.domain->engine.lock, [&] {
        require(other, "fi_mr_bind got no object");
        if (other->fclass == FI_CLASS_EP) return 0; // a region is open to all of its domain's endpoints
        require(other->fclass == FI_CLASS_CNTR, "a region takes counters and endpoints");
        require(flags == FI_REMOTE_WRITE, "a region's counter counts FI_REMOTE_WRITE", FI_EBADFLAGS);
        require(!mr.domain->engine.regions.mode().provider_keys || !(mr.key & Regions::kHasAdapterKey),
                "the adapter serves this region unseen; ask fi_getinfo for FI_RMA_EVENT to count writes",
                FI_EOPNOTSUPP);
        Cntr& cntr = of_domain<Cntr>(*mr.domain, other);
        mr.counters.emplace_back(cntr);
        mr.region->write_counters.push_back(&cntr.counter);
        return 0;
    });
}

int control_mr(fid*, int command, void*) { return command == FI_ENABLE ? 0 : -FI_ENOSYS; }

fi_ops mr_fid_ops = fid_ops(Mr::close, bind_to_mr, control_mr);

Mr::Mr(Domain& owner, const fi_mr_attr& attributes, uint64_t flags)
    : Object(FI_CLASS_MR, mr_fid_ops, attributes.context), domain(owner) {
    require_flags(flags, FI_RMA_EVENT);
    require(attributes.iov_count <= 1 && (attributes.mr_iov || attributes.iov_count == 0),
            "a region is one range of memory");
    require(attributes.offset == 0, "a region's offset must be 0");
    const iovec memory = attributes.iov_count > 0 ? *attributes.mr_iov : iovec{};
    require(memory.iov_len <= UINTPTR_MAX - reinterpret_cast<uintptr_t>(memory.iov_base),
            "the region wraps around");

    const AuthKey auth_key =
        read_auth_key(owner.fabric->api_version, attributes.auth_key, attributes.auth_key_size);

    const BiasedLock::Visitor held(owner.engine.lock);
    region = &owner.engine.regions.add(memory.iov_base, memory.iov_len, attributes.access & kRights,
                                       attributes.requested_key, auth_key);
    mem_desc = region->descriptor();
    key = region->key;
}

int register_vector(fid* domain, const iovec* memory, size_t count, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** result, void* context) {
    fi_mr_attr attributes{};
    attributes.mr_iov = memory;
    attributes.iov_count = count;
    attributes.access = access;
    attributes.offset = offset;
    attributes.requested_key = key;
    attributes.context = context;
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
    return open_object<Mr>(result, Domain::from(handle), *attributes, flags);
}

} // namespace

fi_ops_mr mr_ops{sizeof(fi_ops_mr), register_range, register_vector, register_described};

} // namespace ibx::ofi
