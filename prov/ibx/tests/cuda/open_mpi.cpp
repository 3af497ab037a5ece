// The further calls without which Open MPI's CUDA component does not load. They serve it for plain and
// managed memory. Those that would describe pool and VMM memory say that they are not supported.
#include "cuda/allocation.h"

namespace ibx::cuda {

using namespace model;

namespace {

Result refuse(const char* call) {
    return serve(call, [] { return error::kNotSupported; });
}

// The memory stays pageable, so copies from and to it only end sooner than a real driver's would.
Result accept_host_memory(const char* call, void* memory) {
    return serve_in_context(call, [&](ContextObject&) {
        return memory && !is_device_address(reinterpret_cast<Pointer>(memory)) ? kSuccess
                                                                               : error::kInvalidValue;
    });
}

} // namespace

extern "C" {

// Unlike cuPointerGetAttributes, it fails for memory that the driver does not know.
Result cuPointerGetAttribute(void* value, PointerAttribute attribute, Pointer pointer) {
    const Result refusal =
        serve(__func__, [&] { return allocation_at(pointer) ? kSuccess : error::kInvalidValue; });
    return refusal ? refusal : cuPointerGetAttributes(1, &attribute, &value, pointer);
}

Result cuMemHostRegister_v2(void* memory, size_t /*size*/, unsigned /*flags*/) {
    return accept_host_memory(__func__, memory);
}

Result cuMemHostUnregister(void* memory) { return accept_host_memory(__func__, memory); }

Result cuMemRetainAllocationHandle(PhysicalHandle* /*handle*/, void* address) {
    return serve(__func__, [&] {
        const auto allocation = allocation_at(reinterpret_cast<Pointer>(address));
        return allocation && allocation->kind == Kind::vmm ? error::kNotSupported : error::kInvalidValue;
    });
}

Result cuMemGetAllocationPropertiesFromHandle(PhysicalProperties* /*properties*/, PhysicalHandle /*handle*/) {
    return refuse(__func__);
}

Result cuMemGetAccess(unsigned long long* /*rights*/, const Location* /*location*/, Pointer /*pointer*/) {
    return refuse(__func__);
}

Result cuMemPoolGetAccess(int* /*rights*/, void* /*pool*/, Location* /*location*/) {
    return refuse(__func__);
}
}

} // namespace ibx::cuda
