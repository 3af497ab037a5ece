#include "ofi/shared_context.h"

#include "ofi/arguments.h"
#include "protocol/receive.h"

namespace ibx::ofi {
namespace {

ssize_t receive(SharedContext& shared, const fi_msg& call, uint64_t flags) {
    const Turn turn(shared);
    return locked(shared.worker->lock, [&] {
        require_flags(flags, kReceiveFlags | FI_MSG);
        const Buffer buffer = gather(call.msg_iov, call.desc, call.iov_count);
        Operation& operation = shared.worker->operations.take(
            Role::receive, FI_RECV | FI_MSG | (flags & FI_COMPLETION), call.context, nullptr);
        operation.as_receive() = {};
        operation.buffer = buffer;
        if (const Regions& regions = shared.domain->core.regions; regions.mode().has_gpus)
            regions.locate(operation.buffer);
        post_shared_receive(shared.receives, operation);
    });
}

ssize_t receive_vector(fid_ep* handle, const iovec* iov, void** descriptors, size_t count, fi_addr_t from,
                       void* context) {
    SharedContext& shared = SharedContext::from(handle);
    return receive(shared, {iov, descriptors, count, from, context}, shared.op_flags);
}

ssize_t receive_one(fid_ep* handle, void* buffer, size_t length, void* descriptor, fi_addr_t from,
                    void* context) {
    // The verbs provider lets a null buffer take an empty message, and libfabric's own tests rely on it.
    const iovec whole{buffer, buffer ? length : 0};
    return receive_vector(handle, &whole, &descriptor, 1, from, context);
}

ssize_t receive_described(fid_ep* handle, const fi_msg* call, uint64_t flags) {
    return call ? receive(SharedContext::from(handle), *call, flags) : -FI_EINVAL;
}

ssize_t cancel_shared(fid* handle, void* context) {
    const Turn turn(SharedContext::from(handle));
    return SharedContext::data_call(handle, [&](SharedContext& shared) {
        if (context) shared.receives.cancel(context);
    });
}

int control_context(fid*, int command, void*) { return command == FI_ENABLE ? 0 : -FI_ENOSYS; }

fi_ops context_fid_ops = fid_ops(SharedContext::close, kUnsupported, control_context);
fi_ops_ep context_ops{sizeof(fi_ops_ep), cancel_shared, kNoOption,    kNoOption,
                      kUnsupported,      kUnsupported,  kUnsupported, kUnsupported};
fi_ops_msg receive_ops{sizeof(fi_ops_msg), receive_one,  receive_vector, receive_described, kUnsupported,
                       kUnsupported,       kUnsupported, kUnsupported,   kUnsupported,      kUnsupported};

} // namespace

fi_ops_tagged no_tagged_ops{sizeof(fi_ops_tagged), kUnsupported, kUnsupported, kUnsupported, kUnsupported,
                            kUnsupported,          kUnsupported, kUnsupported, kUnsupported, kUnsupported};

SharedContext::SharedContext(Domain& owner, const fi_rx_attr* attributes, void* context)
    : Object(FI_CLASS_SRX_CTX, context_fid_ops, context),
      Resident(owner.workers),
      domain(owner),
      op_flags(attributes ? attributes->op_flags : 0),
      receives(worker->operations) {
    if (attributes) {
        require(
            !(attributes->caps & kUnsharedCaps) && !(op_flags & FI_MULTI_RECV),
            "a shared receive context takes plain untagged receives; ask fi_getinfo for FI_SHARED_CONTEXT",
            FI_ENOSYS);
        require_granted(*attributes);
    }
    pool.settle_on_first(*this);
    ops = &context_ops;
    msg = &receive_ops;
    tagged = &no_tagged_ops;
}

void SharedContext::before_closing() {
    const BiasedLock::AnyThread held(worker->lock);
    receives.drop_all();
}

} // namespace ibx::ofi
