#pragma once

#include <rdma/fi_domain.h>

// The fields that libfabric added to its structs after 1.17, whose headers ibx is built against. Each exists
// only from the API version that its comment names, so the caller tests that first.
namespace ibx::ofi {

// Each tail starts with the last field of 1.17.
struct [[gnu::may_alias]] DomainAttrTail {
    uint32_t tclass;
    size_t max_ep_auth_key;      // 1.20
    uint32_t max_group_id;       // 2.0
    uint64_t max_cntr_value;     // 2.5
    uint64_t max_err_cntr_value; // 2.5
};

struct [[gnu::may_alias]] MrAttrTail {
    uint64_t device;
    void* hmem_data;       // 1.19
    size_t page_size;      // 1.22
    const fid_mr* base_mr; // 2.0
};

// With this flag of 1.20, fi_mr_attr's first field points to a Dmabuf.
constexpr uint64_t kMrDmabuf = uint64_t{1} << 40;
struct [[gnu::may_alias]] Dmabuf {
    int fd;
    uint64_t offset;
    size_t length;
    void* base_address;
};

struct [[gnu::may_alias]] CqErrEntryTail {
    size_t err_data_size;
    fi_addr_t src_addr; // 1.20
};

struct AvOps {
    size_t size;
    decltype(fi_ops_av::insert) insert;
    decltype(fi_ops_av::insertsvc) insertsvc;
    decltype(fi_ops_av::insertsym) insertsym;
    decltype(fi_ops_av::remove) remove;
    decltype(fi_ops_av::lookup) lookup;
    decltype(fi_ops_av::straddr) straddr;
    decltype(fi_ops_av::av_set) av_set;
    // 1.20. Callers test these against `size`.
    int (*insert_auth_key)(fid_av*, const void*, size_t, fi_addr_t*, uint64_t);
    int (*lookup_auth_key)(fid_av*, fi_addr_t, void*, size_t*);
    int (*set_user_id)(fid_av*, fi_addr_t, fi_addr_t, uint64_t);
};

inline DomainAttrTail& tail_of(fi_domain_attr& attributes) {
    return reinterpret_cast<DomainAttrTail&>(attributes.tclass);
}

inline const MrAttrTail& tail_of(const fi_mr_attr& attributes) {
    return reinterpret_cast<const MrAttrTail&>(attributes.device);
}

inline CqErrEntryTail& tail_of(fi_cq_err_entry& entry) {
    return reinterpret_cast<CqErrEntryTail&>(entry.err_data_size);
}

} // namespace ibx::ofi
