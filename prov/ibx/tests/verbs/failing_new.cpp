#include "failing_new.h"

#include <cstdlib>
#include <new>

#include "sim/control.h"

namespace {

thread_local size_t allocations_left = 0;
thread_local bool failed = false;

} // namespace

void ibx::verbs_test::fail_allocation(size_t nth) {
    allocations_left = nth;
    failed = false;
}

bool ibx::verbs_test::allocation_failed() { return failed; }

void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
    if (allocations_left == 0 || ibx::sim::is_inside() || --allocations_left > 0) return std::malloc(size);
    failed = true;
    return nullptr;
}

void* operator new(size_t size) {
    if (void* memory = operator new(size, std::nothrow)) return memory;
    throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
