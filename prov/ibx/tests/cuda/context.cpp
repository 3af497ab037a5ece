#include "cuda/context.h"

#include <algorithm>
#include <array>

#include "cuda/allocation.h"
#include "cuda/rdma.h"
#include "cuda/stream.h"

namespace ibx::cuda {

using namespace model;

namespace {

// Has no destructor, so it still works while its thread ends. A push that is never popped soon fills it.
struct ContextStack {
    std::array<Context, 64> entries;
    size_t depth;
};

thread_local ContextStack context_stack;
unsigned long long last_context_id = 0;

bool is_known(Context handle) {
    return std::ranges::any_of(every_context(), [&](const ContextObject& known) { return &known == handle; });
}

Result push(Context context) {
    if (!is_known(context)) return error::kInvalidContext;
    if (context_stack.depth == context_stack.entries.size()) return error::kOutOfMemory;
    context_stack.entries[context_stack.depth++] = context;
    return kSuccess;
}

void pop_if_any() { context_stack.depth -= context_stack.depth > 0; }

ContextObject& primary_of(Device device) {
    for (ContextObject& context : every_context()) {
        if (context.primary && context.device == device) return context;
    }
    return every_context().emplace_back(ContextObject{.device = device, .primary = true});
}

ContextObject& unused_context() {
    for (ContextObject& context : every_context()) {
        if (!context.primary && context.id == 0) return context;
    }
    return every_context().emplace_back();
}

void activate(ContextObject& context) {
    if (context.id != 0) return;
    context.id = ++last_context_id;
    context.flags = 0;
    context.fault = kSuccess;
    context.default_queue = std::make_shared<Queue>(context, true);
}

void destroy(ContextObject& context) {
    if (context.id == 0) return;
    end_streams_of(context);
    release_allocations_of(context);
    context.id = 0;
}

template <typename Body>
Result serve_primary(const char* call, Device device, Body body) {
    return serve(call, [&] { return is_device(device) ? body(primary_of(device)) : error::kInvalidDevice; });
}

} // namespace

Context model::current_context() {
    return context_stack.depth > 0 ? context_stack.entries[context_stack.depth - 1] : nullptr;
}

Result cuDevicePrimaryCtxRetain(Context* context, Device device) {
    return serve_primary(__func__, device, [&](ContextObject& primary) {
        if (!context) return error::kInvalidValue;
        activate(primary);
        ++primary.retains;
        return give(context, &primary);
    });
}

Result cuDevicePrimaryCtxRelease_v2(Device device) {
    return serve_primary(__func__, device, [&](ContextObject& primary) {
        if (primary.retains == 0) return error::kInvalidContext;
        if (--primary.retains == 0) destroy(primary);
        return kSuccess;
    });
}

Result cuDevicePrimaryCtxReset_v2(Device device) {
    return serve_primary(__func__, device, [&](ContextObject& primary) {
        destroy(primary);
        return kSuccess;
    });
}

Result cuDevicePrimaryCtxGetState(Device device, unsigned* flags, int* active) {
    return serve_primary(__func__, device, [&](const ContextObject& primary) {
        if (const Result refusal = give(flags, 0)) return refusal;
        return give(active, primary.id != 0);
    });
}

Result cuCtxCreate_v2(Context* context, unsigned /*flags*/, Device device) {
    return serve(__func__, [&] {
        if (!context) return error::kInvalidValue;
        if (!is_device(device)) return error::kInvalidDevice;
        ContextObject& created = unused_context();
        if (const Result refusal = push(&created)) return refusal;
        created.device = device;
        activate(created);
        return give(context, &created);
    });
}

Result cuCtxDestroy_v2(Context context) {
    return serve(__func__, [&] {
        if (!is_known(context) || context->primary || context->id == 0) return error::kInvalidContext;
        destroy(*context);
        if (current_context() == context) pop_if_any();
        return kSuccess;
    });
}

Result cuCtxPushCurrent_v2(Context context) {
    return serve(__func__, [&] { return context ? push(context) : error::kInvalidValue; });
}

Result cuCtxPopCurrent_v2(Context* context) {
    return serve(__func__, [&] {
        if (!current_context()) return error::kInvalidContext;
        if (context) *context = current_context();
        pop_if_any();
        return kSuccess;
    });
}

Result cuCtxSetCurrent(Context context) {
    return serve(__func__, [&] {
        if (context && !is_known(context)) return error::kInvalidContext;
        pop_if_any();
        return context ? push(context) : kSuccess;
    });
}

Result cuCtxGetCurrent(Context* context) {
    return serve(__func__, [&] { return give(context, current_context()); });
}

Result cuCtxGetId(Context context, unsigned long long* id) {
    return serve(__func__, [&] {
        if (!context) context = current_context();
        if (!is_known(context)) return error::kInvalidContext;
        return context->id == 0 ? error::kContextIsDestroyed : give(id, context->id);
    });
}

// Every context maps host memory, but that is not among the flags that may be set.
Result cuCtxGetFlags(unsigned* flags) {
    return serve_in_context(
        __func__, [&](ContextObject& context) { return give(flags, context.flags | kContextMapsHost); });
}

Result cuCtxSetFlags(unsigned flags) {
    return serve_in_context(__func__, [&](ContextObject& context) {
        return flags & kContextMapsHost ? error::kInvalidValue : give(&context.flags, flags);
    });
}

Result cuCtxGetDevice(Device* device) {
    return serve_in_context(__func__,
                            [&](const ContextObject& context) { return give(device, context.device); });
}

Result cuCtxSynchronize() {
    return serve_in_context(__func__, [&](ContextObject& context) {
        Result outcome = kSuccess;
        auto queues = context.other_queues;
        queues.push_back(context.default_queue);
        for (const auto& queue : queues) {
            if (const Result trouble = queue->synchronize()) outcome = trouble;
        }
        land_writes_to(context.device);
        return outcome;
    });
}

} // namespace ibx::cuda
