#include "simulation/allocations.h"

#include <sys/epoll.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <unordered_map>

#include "sim/control.h"

namespace ibx::simulation {
namespace {

uint64_t until_failure = 0;
const char* failed = "";
Holdings held{};
std::unordered_map<void*, size_t>* blocks = nullptr;
bool keeping_books = false;
bool out_of_memory = false;

bool is_providers() { return !keeping_books && !sim::is_inside(); }

bool fails(const char* function, int error = ENOMEM) {
    if (until_failure == 0 || !is_providers() || --until_failure > 0) return false;
    failed = function;
    errno = error;
    return true;
}

size_t with_overhead(size_t size) { return size == 0 ? 0 : std::max<size_t>(32, (size + 8 + 15) / 16 * 16); }

void* allocate(size_t size, auto real) {
    if (fails("operator new") || (out_of_memory && is_providers())) throw std::bad_alloc();
    void* block = real();
    if (!blocks || !is_providers()) return block;
    keeping_books = true;
    size_t& recorded = (*blocks)[block];
    held.block_bytes += size - recorded;
    held.heap_bytes += with_overhead(size) - with_overhead(recorded);
    recorded = size;
    keeping_books = false;
    return block;
}

void* forget(void* block) {
    if (!blocks || keeping_books) return block;
    keeping_books = true;
    if (const auto entry = blocks->extract(block)) {
        held.block_bytes -= entry.mapped();
        held.heap_bytes -= with_overhead(entry.mapped());
    }
    keeping_books = false;
    return block;
}

} // namespace

Holdings provider_holdings() {
    if (!blocks) blocks = new std::unordered_map<void*, size_t>;
    held.blocks = blocks->size();
    return held;
}

void fail_allocation(uint64_t nth) {
    until_failure = nth;
    failed = "";
}

void set_out_of_memory(bool out) { out_of_memory = out; }

std::string failed_allocation() {
    keeping_books = true;
    std::string name = failed;
    keeping_books = false;
    return name;
}

// The mangled names are operator new and delete: plain (nw, dl) or for arrays (na, da), with a size (m), or
// with an alignment.
extern "C" {

void* __real__Znwm(size_t);
void* __real__Znam(size_t);
void* __real__ZnwmSt11align_val_t(size_t, std::align_val_t);
void __real__ZdlPv(void*);
void __real__ZdaPv(void*);
void __real__ZdlPvm(void*, size_t);
void __real__ZdaPvm(void*, size_t);
void __real__ZdlPvmSt11align_val_t(void*, size_t, std::align_val_t);
void* __real_malloc(size_t);
void* __real_calloc(size_t, size_t);
char* __real_strdup(const char*);
void* __real_mmap(void*, size_t, int, int, int, off_t);
int __real_munmap(void*, size_t);
int __real_eventfd(unsigned, int);
int __real_epoll_create1(int);
int __real_epoll_ctl(int, int, int, epoll_event*);

void* __wrap__Znwm(size_t size) {
    return allocate(size, [=] { return __real__Znwm(size); });
}
void* __wrap__Znam(size_t size) {
    return allocate(size, [=] { return __real__Znam(size); });
}
void* __wrap__ZnwmSt11align_val_t(size_t size, std::align_val_t alignment) {
    return allocate(size, [=] { return __real__ZnwmSt11align_val_t(size, alignment); });
}

void __wrap__ZdlPv(void* block) { __real__ZdlPv(forget(block)); }
void __wrap__ZdaPv(void* block) { __real__ZdaPv(forget(block)); }
void __wrap__ZdlPvm(void* block, size_t size) { __real__ZdlPvm(forget(block), size); }
void __wrap__ZdaPvm(void* block, size_t size) { __real__ZdaPvm(forget(block), size); }
void __wrap__ZdlPvmSt11align_val_t(void* block, size_t size, std::align_val_t alignment) {
    __real__ZdlPvmSt11align_val_t(forget(block), size, alignment);
}

// libfabric frees what these three give, so only LeakSanitizer can follow it.
void* __wrap_malloc(size_t size) { return fails("malloc") ? nullptr : __real_malloc(size); }
void* __wrap_calloc(size_t count, size_t size) {
    return fails("calloc") ? nullptr : __real_calloc(count, size);
}
char* __wrap_strdup(const char* text) { return fails("strdup") ? nullptr : __real_strdup(text); }

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset) {
    if (fails("mmap")) return MAP_FAILED;
    void* mapping = __real_mmap(address, size, protection, flags, fd, offset);
    if (mapping != MAP_FAILED) held.mapped_bytes += size;
    return mapping;
}

int __wrap_munmap(void* address, size_t size) {
    held.mapped_bytes -= size;
    return __real_munmap(address, size);
}

int __wrap_eventfd(unsigned count, int flags) {
    return fails("eventfd", EMFILE) ? -1 : __real_eventfd(count, flags);
}
int __wrap_epoll_create1(int flags) {
    return fails("epoll_create1", EMFILE) ? -1 : __real_epoll_create1(flags);
}
int __wrap_epoll_ctl(int set, int operation, int fd, epoll_event* event) {
    return operation == EPOLL_CTL_ADD && fails("epoll_ctl") ? -1
                                                            : __real_epoll_ctl(set, operation, fd, event);
}
}

} // namespace ibx::simulation
