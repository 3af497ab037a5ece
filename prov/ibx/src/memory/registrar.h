#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

// Memory registration (ibv_reg_mr) as the layers that include no verbs header see it.
namespace ibx {

// What a registration allows beyond local reads. With `relaxed`, the adapter may reorder its writes to the
// memory, so nobody may look at it before a completion, and no two transfers may overlap in it.
enum class Access : unsigned { none = 0, local_write = 1, remote_read = 2, remote_write = 4, relaxed = 8 };

constexpr Access operator|(Access left, Access right) { return Access(unsigned(left) | unsigned(right)); }
constexpr bool allows(Access granted, Access wanted) { return (granted | wanted) == granted; }

struct AdapterKeys {
    uint32_t local = 0;
    uint32_t remote = 0;
    uint32_t serial = 0; // see Fragment::serial
};

// Pins memory for an adapter. The verbs link implements it.
class Registrar {
public:
    struct Pin {
        void* handle = nullptr; // null on failure
        AdapterKeys keys;
        int error = 0; // errno
    };

    // pin() makes a system call, so its caller holds off pthread_cancel. unpin() does that itself. `iova` is
    // the address by which work requests name `start`, and lies as far into a page.
    virtual Pin pin(void* start, size_t size, Access access, uint64_t iova) noexcept = 0;
    virtual void unpin(void* handle) noexcept = 0;

protected:
    ~Registrar() = default;
};

using Iova = std::optional<uint64_t>; // or else the memory's own address

// Owns one pin. It is false when there is none, and error() then says why.
class Registration {
public:
    Registration() = default;
    Registration(Registrar& registrar, void* start, size_t size, Access access, Iova iova = {}) noexcept
        : registrar_(&registrar),
          pin_(registrar.pin(start, size, access, iova.value_or(reinterpret_cast<uintptr_t>(start)))) {}
    Registration(Registrar& registrar, Registrar::Pin pin) noexcept : registrar_(&registrar), pin_(pin) {}
    Registration(Registration&& other) noexcept
        : registrar_(other.registrar_), pin_(std::exchange(other.pin_, {})) {}
    Registration& operator=(Registration other) noexcept {
        std::swap(registrar_, other.registrar_);
        std::swap(pin_, other.pin_);
        return *this;
    }
    ~Registration() {
        if (pin_.handle) registrar_->unpin(pin_.handle);
    }

    explicit operator bool() const { return pin_.handle; }
    AdapterKeys keys() const { return pin_.keys; }
    int error() const { return pin_.error; }

private:
    Registrar* registrar_ = nullptr;
    Registrar::Pin pin_;
};

} // namespace ibx
