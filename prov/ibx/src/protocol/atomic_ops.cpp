#include "protocol/atomic_ops.h"

#include <rdma/fi_domain.h>

#include <array>
#include <atomic>
#include <complex>
#include <cstring>
#include <mutex>

#include "support/threads/fork.h"

namespace ibx {
namespace {

enum class Family { integer, real, complex };

template <typename T>
T load(const std::byte* from) {
    T value{};
    if (from) std::memcpy(static_cast<void*>(&value), from, sizeof value);
    return value;
}

template <typename T, Family family>
T combine(uint32_t operation, T old, T operand, T comparand) {
    const auto truth = [](bool holds) { return holds ? T(1) : T(0); };
    if constexpr (family == Family::integer) {
        using Wide = unsigned __int128; // wraps, where signed overflow would be undefined
        if (operation == FI_SUM) return T(Wide(old) + Wide(operand));
        if (operation == FI_PROD) return T(Wide(old) * Wide(operand));
        if (operation == FI_BOR) return old | operand;
        if (operation == FI_BAND) return old & operand;
        if (operation == FI_BXOR) return old ^ operand;
        if (operation == FI_MSWAP) return (operand & comparand) | (old & ~comparand);
    } else {
        if (operation == FI_SUM) return old + operand;
        if (operation == FI_PROD) return old * operand;
    }
    if constexpr (family != Family::complex) {
        if (operation == FI_MIN) return operand < old ? operand : old;
        if (operation == FI_MAX) return operand > old ? operand : old;
        if (operation == FI_CSWAP_LE) return comparand <= old ? operand : old;
        if (operation == FI_CSWAP_LT) return comparand < old ? operand : old;
        if (operation == FI_CSWAP_GE) return comparand >= old ? operand : old;
        if (operation == FI_CSWAP_GT) return comparand > old ? operand : old;
    }
    if (operation == FI_LOR) return truth(old != T(0) || operand != T(0));
    if (operation == FI_LAND) return truth(old != T(0) && operand != T(0));
    if (operation == FI_LXOR) return truth((old != T(0)) != (operand != T(0)));
    if (operation == FI_CSWAP) return comparand == old ? operand : old;
    if (operation == FI_CSWAP_NE) return comparand != old ? operand : old;
    return operand; // FI_ATOMIC_WRITE
}

// Several domains of a process may expose the same memory.
struct WideElements {
    std::mutex mutex;
};

// Returns the old value. An aligned scalar that fits a machine word is updated with the CPU's own atomics, so
// it is safe against the target's threads too. For the rest, a lock is the guarantee.
template <typename T, Family family>
T update(uint32_t operation, std::byte* element, T operand, T comparand) {
    if constexpr (sizeof(T) <= sizeof(void*) && family != Family::complex) {
        if (reinterpret_cast<uintptr_t>(element) % sizeof(T) == 0) {
            const std::atomic_ref word(*reinterpret_cast<T*>(element));
            T old = word.load();
            if (operation == FI_ATOMIC_READ) return old;
            while (!word.compare_exchange_weak(old, combine<T, family>(operation, old, operand, comparand)))
                continue;
            return old;
        }
    }
    const std::lock_guard lock(per_process<WideElements>().mutex);
    const T old = load<T>(element);
    if (operation == FI_ATOMIC_READ) return old;
    const T updated = combine<T, family>(operation, old, operand, comparand);
    std::memcpy(element, &updated, sizeof updated);
    return old;
}

template <typename T, Family family>
void apply(uint32_t operation, std::byte* target, size_t size, const std::byte* operands,
           const std::byte* comparands, std::byte* old_values) {
    for (size_t at = 0; at < size; at += sizeof(T)) {
        const auto element_of = [at](const std::byte* array) {
            return load<T>(array ? array + at : nullptr);
        };
        T old;
        std::memset(static_cast<void*>(&old), 0,
                    sizeof old); // long double has padding, which goes to the peer
        old = update<T, family>(operation, target + at, element_of(operands), element_of(comparands));
        if (old_values) std::memcpy(old_values + at, &old, sizeof old);
    }
}

struct Datatype {
    size_t size;
    Family family;
    decltype(&ibx::apply<int, Family::integer>) apply;
};

template <typename T, Family family = Family::integer>
constexpr Datatype kDatatype{sizeof(T), family, apply<T, family>};

// In the order of enum fi_datatype.
constexpr std::array kDatatypes{
    kDatatype<int8_t>,
    kDatatype<uint8_t>,
    kDatatype<int16_t>,
    kDatatype<uint16_t>,
    kDatatype<int32_t>,
    kDatatype<uint32_t>,
    kDatatype<int64_t>,
    kDatatype<uint64_t>,
    kDatatype<float, Family::real>,
    kDatatype<double, Family::real>,
    kDatatype<std::complex<float>, Family::complex>,
    kDatatype<std::complex<double>, Family::complex>,
    kDatatype<long double, Family::real>,
    kDatatype<std::complex<long double>, Family::complex>,
    kDatatype<__int128>,
    kDatatype<unsigned __int128>,
};
static_assert(kDatatypes.size() == FI_UINT128 + 1);

// The last family, in the order above, for which an operation means something.
Family widest_family(uint32_t operation) {
    const auto is_one_of = [operation](auto... some) { return ((operation == some) || ...); };
    if (is_one_of(FI_BOR, FI_BAND, FI_BXOR, FI_MSWAP)) return Family::integer;
    if (is_one_of(FI_MIN, FI_MAX, FI_CSWAP_LE, FI_CSWAP_LT, FI_CSWAP_GE, FI_CSWAP_GT)) return Family::real;
    return Family::complex;
}

} // namespace

size_t atomic_size(uint32_t datatype) { return datatype < kDatatypes.size() ? kDatatypes[datatype].size : 0; }

void prepare_for_atomics() { per_process<WideElements>(); }

bool atomic_compares(uint32_t operation) { return operation >= FI_CSWAP && operation <= FI_MSWAP; }

bool atomic_defined(uint32_t datatype, uint32_t operation, AtomicForm form) {
    if (datatype >= kDatatypes.size() || operation > FI_MSWAP) return false;
    if (atomic_compares(operation) != (form == AtomicForm::comparing)) return false;
    if (operation == FI_ATOMIC_READ && form == AtomicForm::plain) return false;
    return kDatatypes[datatype].family <= widest_family(operation);
}

void apply_atomic(uint32_t datatype, uint32_t operation, std::byte* target, size_t size,
                  const std::byte* operands, const std::byte* comparands, std::byte* old_values) {
    kDatatypes[datatype].apply(operation, target, size, operands, comparands, old_values);
}

} // namespace ibx
