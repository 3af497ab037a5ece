// fi_atomic(3). It checks each call's arrays, and hands one AtomicRequest to protocol/atomics.h.

#include "protocol/atomics.h"
#include "ofi/arguments.h"
#include "protocol/atomic_ops.h"

namespace ibx::ofi {
namespace {

struct Elements {
    const fi_ioc* pieces = nullptr;
    void* const* descriptors = nullptr;
    size_t count = 0;
};

// The application's arrays. Those that a call does not have are empty.
struct Arrays {
    Elements operands;
    Elements comparands;
    Elements results;
};

struct AtomicCall {
    AtomicForm form;
    fi_addr_t peer;
    uint32_t datatype;
    uint32_t operation;
    void* context;
    Arrays arrays;
};

// The remote memory: the address and key of a simple call, or the rma_iov of an fi_msg_atomic.
struct Where {
    uint64_t address;
    uint64_t key;
    const fi_msg_atomic* described;
};

Buffer gather_elements(Elements elements, size_t unit) {
    return gather(elements.pieces, elements.descriptors, elements.count, unit);
}

AtomicRequest read_arrays(const AtomicCall& call) {
    require(atomic_defined(call.datatype, call.operation, call.form),
            "that atomic operation is not defined for the datatype or the call; see fi_atomicvalid",
            FI_EOPNOTSUPP);
    const size_t unit = atomic_size(call.datatype);
    const bool has_operands = call.operation != FI_ATOMIC_READ;
    AtomicRequest request{.datatype = call.datatype,
                          .operation = call.operation,
                          .operands = gather_elements(has_operands ? call.arrays.operands : Elements(), unit),
                          .comparands = gather_elements(call.arrays.comparands, unit),
                          .results = gather_elements(call.arrays.results, unit)};
    const size_t length = request.length = (has_operands ? request.operands : request.results).size();
    static_assert(kMaxAtomicBytes == 2048);
    require(length <= kMaxAtomicBytes, "an atomic operation covers at most 2048 bytes; see fi_atomicvalid",
            FI_EMSGSIZE);
    require(call.form == AtomicForm::plain || request.results.size() == length,
            "the results differ in count from the operands");
    require(call.form != AtomicForm::comparing || request.comparands.size() == length,
            "the comparands differ in count from the operands");
    return request;
}

ssize_t post(Ep& ep, const AtomicCall& call, uint64_t flags, const Where& where) {
    return locked(ep.worker->lock, [&] {
        const uint64_t direction = call.form == AtomicForm::plain ? FI_WRITE : FI_READ;
        ep.permit(direction);
        AtomicRequest request = read_arrays(call);
        check_inject_size(flags, request.operands.size());
        if (ep.has_gpus) {
            for (Buffer* array : {&request.operands, &request.comparands, &request.results})
                ep.core->peers.regions.locate(*array);
        }

        const fi_rma_iov whole{where.address, request.length, where.key};
        const Targets targets = where.described
                                    ? gather_targets(where.described->rma_iov, where.described->rma_iov_count,
                                                     atomic_size(call.datatype))
                                    : gather_targets(&whole, 1);
        require(targets.length == request.length, "the local and the remote arrays differ in total count");
        const uint64_t data = where.described ? where.described->data : 0;
        request.access = {FI_ATOMIC | direction | flags, data, call.context, targets.span()};
        return post_if_admitted(ep.peer_at(call.peer), false, 0,
                                [&](Peer& peer) { post_atomic(peer, request); });
    });
}

ssize_t post_simple(fid_ep* handle, const AtomicCall& call, const Where& where) {
    Ep& ep = Ep::from(handle);
    return post(ep, call, ep.transmit.defaults & ~FI_INJECT, where); // operands are always copied
}

ssize_t post_described(fid_ep* handle, AtomicForm form, const fi_msg_atomic* call, Elements comparands,
                       Elements results, uint64_t flags) {
    Ep& ep = Ep::from(handle);
    return caught([&] {
        require(call, "the call's description is null");
        require(!(flags & FI_TAGGED), "atomics cannot target tagged receive buffers; see fi_query_atomic",
                FI_EOPNOTSUPP);
        const uint64_t allowed = FI_ATOMIC | kWriteFlags | (form == AtomicForm::plain ? 0 : kReadFlags);
        const Arrays arrays{{call->msg_iov, call->desc, call->iov_count}, comparands, results};
        return post(ep, {form, call->addr, call->datatype, call->op, call->context, arrays},
                    memory_flags(ep, flags, allowed), {.described = call});
    });
}

ssize_t update_vector(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_addr_t peer,
                      uint64_t address, uint64_t key, fi_datatype datatype, fi_op operation, void* context) {
    return post_simple(
        ep, {AtomicForm::plain, peer, datatype, operation, context, {{operands, descriptors, count}}},
        {address, key});
}

ssize_t fetch_vector(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_ioc* results,
                     void** result_descriptors, size_t result_count, fi_addr_t peer, uint64_t address,
                     uint64_t key, fi_datatype datatype, fi_op operation, void* context) {
    const Arrays arrays{{operands, descriptors, count}, {}, {results, result_descriptors, result_count}};
    return post_simple(ep, {AtomicForm::fetching, peer, datatype, operation, context, arrays},
                       {address, key});
}

ssize_t compare_vector(fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count,
                       const fi_ioc* comparands, void** comparand_descriptors, size_t comparand_count,
                       fi_ioc* results, void** result_descriptors, size_t result_count, fi_addr_t peer,
                       uint64_t address, uint64_t key, fi_datatype datatype, fi_op operation, void* context) {
    const Arrays arrays{{operands, descriptors, count},
                        {comparands, comparand_descriptors, comparand_count},
                        {results, result_descriptors, result_count}};
    return post_simple(ep, {AtomicForm::comparing, peer, datatype, operation, context, arrays},
                       {address, key});
}

fi_ioc array(const void* start, size_t count) { return {const_cast<void*>(start), count}; }

ssize_t update(fid_ep* ep, const void* operands, size_t count, void* descriptor, fi_addr_t peer,
               uint64_t address, uint64_t key, fi_datatype datatype, fi_op operation, void* context) {
    const fi_ioc in = array(operands, count);
    return update_vector(ep, &in, &descriptor, 1, peer, address, key, datatype, operation, context);
}

ssize_t inject(fid_ep* handle, const void* operands, size_t count, fi_addr_t peer, uint64_t address,
               uint64_t key, fi_datatype datatype, fi_op operation) {
    Ep& ep = Ep::from(handle);
    const fi_ioc in = array(operands, count);
    return post(ep, {AtomicForm::plain, peer, datatype, operation, nullptr, {.operands = {&in, nullptr, 1}}},
                memory_inject_flags(ep), {address, key});
}

ssize_t fetch(fid_ep* ep, const void* operands, size_t count, void* descriptor, void* results,
              void* result_descriptor, fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype datatype,
              fi_op operation, void* context) {
    fi_ioc in = array(operands, count), out = array(results, count);
    return fetch_vector(ep, &in, &descriptor, 1, &out, &result_descriptor, 1, peer, address, key, datatype,
                        operation, context);
}

ssize_t compare(fid_ep* ep, const void* operands, size_t count, void* descriptor, const void* comparands,
                void* comparand_descriptor, void* results, void* result_descriptor, fi_addr_t peer,
                uint64_t address, uint64_t key, fi_datatype datatype, fi_op operation, void* context) {
    fi_ioc in = array(operands, count), against = array(comparands, count), out = array(results, count);
    return compare_vector(ep, &in, &descriptor, 1, &against, &comparand_descriptor, 1, &out,
                          &result_descriptor, 1, peer, address, key, datatype, operation, context);
}

ssize_t update_described(fid_ep* ep, const fi_msg_atomic* call, uint64_t flags) {
    return post_described(ep, AtomicForm::plain, call, {}, {}, flags);
}

ssize_t fetch_described(fid_ep* ep, const fi_msg_atomic* call, fi_ioc* results, void** result_descriptors,
                        size_t result_count, uint64_t flags) {
    return post_described(ep, AtomicForm::fetching, call, {}, {results, result_descriptors, result_count},
                          flags);
}

ssize_t compare_described(fid_ep* ep, const fi_msg_atomic* call, const fi_ioc* comparands,
                          void** comparand_descriptors, size_t comparand_count, fi_ioc* results,
                          void** result_descriptors, size_t result_count, uint64_t flags) {
    return post_described(ep, AtomicForm::comparing, call,
                          {comparands, comparand_descriptors, comparand_count},
                          {results, result_descriptors, result_count}, flags);
}

int max_elements(AtomicForm form, uint32_t datatype, uint32_t operation, size_t* count) {
    if (!atomic_defined(datatype, operation, form)) return -FI_EOPNOTSUPP;
    if (count) *count = kMaxAtomicBytes / atomic_size(datatype);
    return 0;
}

template <AtomicForm form>
int check_valid(fid_ep*, fi_datatype datatype, fi_op operation, size_t* count) {
    return max_elements(form, datatype, operation, count);
}

} // namespace

int query_atomic(fid_domain* domain, fi_datatype datatype, fi_op operation, fi_atomic_attr* attributes,
                 uint64_t flags) noexcept {
    if ((flags & FI_TAGGED) || ((flags & FI_HMEM) && !Domain::from(domain).core.regions.mode().has_gpus))
        return -FI_EOPNOTSUPP;
    flags &= ~FI_HMEM; // GPU memory takes all that the host's does
    if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
    if (!attributes) return -FI_EINVAL;
    const AtomicForm form = flags == 0                 ? AtomicForm::plain
                            : flags == FI_FETCH_ATOMIC ? AtomicForm::fetching
                                                       : AtomicForm::comparing;
    attributes->size = atomic_size(datatype);
    return max_elements(form, datatype, operation, &attributes->count);
}

fi_ops_atomic atomic_ops{
    .size = sizeof(fi_ops_atomic),
    .write = update,
    .writev = update_vector,
    .writemsg = update_described,
    .inject = inject,
    .readwrite = fetch,
    .readwritev = fetch_vector,
    .readwritemsg = fetch_described,
    .compwrite = compare,
    .compwritev = compare_vector,
    .compwritemsg = compare_described,
    .writevalid = check_valid<AtomicForm::plain>,
    .readwritevalid = check_valid<AtomicForm::fetching>,
    .compwritevalid = check_valid<AtomicForm::comparing>,
};

} // namespace ibx::ofi
