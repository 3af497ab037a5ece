// An endpoint's options, and fi_cancel.

#include "ofi/endpoint.h"
#include "ofi/gpu_options.h"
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

std::optional<size_t> option_value(const Ep& ep, int name) {
    if (name == FI_OPT_MIN_MULTI_RECV) return ep.core->matcher.min_multi_receive;
    if (name == FI_OPT_CM_DATA_SIZE) return connection_data_limit(ep.core->peers.gate.key());
    const auto promised = ep.promised_limits.find(name);
    return promised == ep.promised_limits.end() ? fixed_limit(name) : promised->second;
}

int get_option(fid* handle, int level, int name, void* value, size_t* size) {
    return Ep::control_call(handle, [&](Ep& ep) {
        const std::optional<size_t> current = option_value(ep, name);
        if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
        if (!current) return get_gpu_option(ep, name, value, size);
        return copy_out(&*current, sizeof *current, value, size);
    });
}

// A promise to stay below one of the fixed limits is kept for get_option(), and not enforced.
int set_option(fid* handle, int level, int name, const void* value, size_t size) {
    return Ep::control_call(handle, [&](Ep& ep) {
        const std::optional<size_t> limit = fixed_limit(name);
        if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
        if (name != FI_OPT_MIN_MULTI_RECV && !limit) return set_gpu_option(ep, name, value, size);
        require(value && size == sizeof(size_t), "that option is a size_t");
        const size_t wanted = *static_cast<const size_t*>(value);
        if (limit && wanted > *limit) fail(FI_EINVAL, "that option is at most ", *limit);
        size_t& option = limit ? ep.promised_limits[name] : ep.core->matcher.min_multi_receive;
        option = wanted;
        return 0;
    });
}

ssize_t cancel(fid* handle, void* context) {
    const Turn turn(Ep::from(handle));
    return Ep::data_call(handle, [&](Ep& ep) {
        if (context) ibx::cancel(ep.core->matcher, context);
    });
}

} // namespace

fi_ops_ep option_ops{sizeof(fi_ops_ep), cancel,       get_option,   set_option,
                     kUnsupported,      kUnsupported, kUnsupported, kUnsupported};

} // namespace ibx::ofi
