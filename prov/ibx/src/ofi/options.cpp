// An endpoint's options, and fi_cancel.

#include "ofi/endpoint.h"
#include "protocol/cancel.h"

namespace ibx::ofi {
namespace {

// Options of libfabric 1.21 and later, by number, since ibx is built against older headers.
enum LaterOption {
    kMaxMessageOption = 12,
    kMaxTaggedOption,
    kMaxRmaOption,
    kMaxAtomicOption,
    kInjectMessageOption,
    kInjectTaggedOption,
    kInjectRmaOption,
    kInjectAtomicOption,
};

std::optional<size_t> fixed_limit(int name) {
    if (name >= kMaxMessageOption && name <= kMaxRmaOption) return kMaxMessageSize;
    if (name == kMaxAtomicOption) return kMaxAtomicBytes;
    if (name >= kInjectMessageOption && name <= kInjectAtomicOption) return kInjectSize;
    return std::nullopt;
}

int get_option(fid* handle, int level, int name, void* value, size_t* size) {
    Ep& ep = Ep::from(handle);
    return controlled(ep.engine.lock, [&] {
        const std::optional<size_t> current = name == FI_OPT_MIN_MULTI_RECV ? ep.core->min_multi_receive
                                              : name == FI_OPT_CM_DATA_SIZE
                                                  ? connection_data_limit(ep.core->gate.key())
                                                  : fixed_limit(name);
        if (level != FI_OPT_ENDPOINT || !current) return -FI_ENOPROTOOPT;
        return copy_out(&*current, sizeof *current, value, size);
    });
}

// A promise to stay below one of the fixed limits is accepted, and changes nothing.
int set_option(fid* handle, int level, int name, const void* value, size_t size) {
    Ep& ep = Ep::from(handle);
    return controlled(ep.engine.lock, [&] {
        const std::optional<size_t> limit = fixed_limit(name);
        if (level != FI_OPT_ENDPOINT || (name != FI_OPT_MIN_MULTI_RECV && !limit)) return -FI_ENOPROTOOPT;
        require(value && size == sizeof(size_t), "that option is a size_t");
        const size_t wanted = *static_cast<const size_t*>(value);
        if (limit) return wanted <= *limit ? 0 : -FI_EINVAL;
        ep.core->min_multi_receive = wanted;
        return 0;
    });
}

ssize_t cancel(fid* handle, void* context) {
    Ep& ep = Ep::from(handle);
    return locked(ep.engine.lock, [&] { return ibx::cancel(*ep.core, context), 0; });
}

} // namespace

fi_ops_ep option_ops{sizeof(fi_ops_ep), cancel,       get_option,   set_option,
                     kUnsupported,      kUnsupported, kUnsupported, kUnsupported};

} // namespace ibx::ofi
