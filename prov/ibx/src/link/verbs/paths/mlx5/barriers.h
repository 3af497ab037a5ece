#pragma once

#include <endian.h>
#include <linux/types.h>

#include <cstdint>

// The order in which an adapter sees this processor's accesses. The fences of C++ speak only of other
// processors.
namespace ibx::verbs::mlx5 {

#if defined(__x86_64__)
constexpr bool kHasBarriers = true;
// Earlier stores to memory come before later ones.
inline void order_stores() { asm volatile("" ::: "memory"); }
// The same where some go to a doorbell page, which combines writes. It also sends those on their way.
inline void flush_stores() { asm volatile("sfence" ::: "memory"); }
// Later loads see what the adapter wrote before the value just loaded.
inline void order_loads() { asm volatile("lfence" ::: "memory"); }
// Earlier loads are done before the adapter sees a later store, which lets it overwrite what they read.
inline void order_loads_before_stores() { asm volatile("" ::: "memory"); }
#elif defined(__aarch64__)
constexpr bool kHasBarriers = true;
inline void order_stores() { asm volatile("dsb st" ::: "memory"); }
inline void flush_stores() { asm volatile("dsb st" ::: "memory"); }
inline void order_loads() { asm volatile("dsb ld" ::: "memory"); }
inline void order_loads_before_stores() { order_loads(); }
#else
constexpr bool kHasBarriers = false;
inline void order_stores() {}
inline void flush_stores() {}
inline void order_loads() {}
inline void order_loads_before_stores() {}
#endif

// A doorbell record is a word in memory, from which the adapter learns how far a ring has come.
inline void set_record(__be32* record, uint32_t value) {
    order_stores();
    __atomic_store_n(record, htobe32(value), __ATOMIC_RELEASE);
}

} // namespace ibx::verbs::mlx5
