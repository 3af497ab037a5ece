#include "transport/mirror.h"

#include "transport/cuda.h"

namespace ibx::bench {

Mirror::Mirror(Bytes host, Memory memory) : host_(host.data()), start_(host_) {
    if (memory == Memory::Host) return;
    cuda::Pointer start = 0;
    CUDA_MUST(cuMemAlloc_v2, &start, host.size());
    start_ = reinterpret_cast<std::byte*>(start);
}

Mirror::~Mirror() {
    if (start_ != host_) CUDA_TRY(cuMemFree_v2, as_cuda_pointer(start_));
}

// Only the default stream is awaited. Awaiting the context would hide a receive that has completed too early.
void Mirror::copy(Bytes to, Bytes from) {
    if (to.data() == from.data()) return;
    CUDA_MUST(cuMemcpy, as_cuda_pointer(to.data()), as_cuda_pointer(from.data()), to.size());
    CUDA_MUST(cuStreamSynchronize, nullptr);
}

} // namespace ibx::bench
