// GPU memory for tests, from whichever libcuda.so.1 the loader finds: a real driver or the simulated one.
#pragma once

#include "cuda/api.h"
#include "cuda/control.h"
#include "harness/pattern.h"

#include <string>

// Each ends a test, or its fixture's SetUp(), with the reason. Under IBX_TEST_NEEDS_GPU=1, too few GPUs fail
// it.
#define SKIP_WITHOUT_GPUS(count) \
    if (const std::string why = ::ibx::test::lack_of_gpus(count); !why.empty()) GTEST_SKIP() << why
#define SKIP_WITHOUT_GPU() SKIP_WITHOUT_GPUS(1)
#define SKIP_WITHOUT_SIMULATED_GPU() \
    if (::ibx::test::simulated_gpu() == nullptr) GTEST_SKIP() << "this needs the simulated CUDA driver"

// A function of cuda/api.h in the loaded driver: check_cuda(CUDA_CALL(cuMemAlloc_v2)(&pointer, size)).
#define CUDA_CALL(name) reinterpret_cast<decltype(&::ibx::cuda::name)>(::ibx::test::cuda_symbol(#name))

namespace ibx::test {

// Why a test that needs so many GPUs cannot run, or "". Starts the driver.
std::string lack_of_gpus(int wanted);
// Null on a real driver, or with none. Does not start the driver.
cuda::model::Control* simulated_gpu();

void* cuda_symbol(const char* name);
void check_cuda(cuda::Result result, Where where = {});

// Makes a device's primary context current for a scope. Nothing else in the harness leaves one current, so
// the provider is called without.
class OnDevice {
public:
    explicit OnDevice(int device = 0);
    OnDevice(const OnDevice&) = delete;
    ~OnDevice();
};

// What an application does before it uses data that was written to it with no completion at its own side.
// It also ends the provider's copies, so it hides a completion that came too early.
void synchronize_gpu(int device = 0);

// The same bytes, once their GPU, if any, can see what adapters have written to them. It ends no copy.
// fi_cq(3) leaves this to the application after a write that has no completion at its target.
View flushed(View bytes);

enum class MemoryKind { plain, managed, pool, vmm, pinned_host };
constexpr MemoryKind kMemoryKinds[] = {MemoryKind::plain, MemoryKind::managed, MemoryKind::pool,
                                       MemoryKind::vmm, MemoryKind::pinned_host};
const char* name_of(MemoryKind kind);

// Starts blank. Its copies have ended when they return, and wait for none of the provider's.
class DeviceBuffer {
public:
    // A VMM buffer of more than the driver's granularity is two mappings in one reservation.
    explicit DeviceBuffer(size_t size, MemoryKind kind = MemoryKind::plain, int device = 0);
    DeviceBuffer(const DeviceBuffer&) = delete;
    ~DeviceBuffer();

    // The one in which these bytes begin, or null.
    static DeviceBuffer* holding(View bytes);

    // The CPU may touch it only if it is managed or pinned.
    [[nodiscard]] uint8_t* data() const { return reinterpret_cast<uint8_t*>(start_); }
    [[nodiscard]] cuda::Pointer pointer() const { return start_; }
    [[nodiscard]] size_t size() const { return size_; }
    [[nodiscard]] Buffer span() const { return {data(), size_}; }
    [[nodiscard]] MemoryKind kind() const { return kind_; }
    [[nodiscard]] int device() const { return device_; }
    // No other buffer of the process has had it.
    [[nodiscard]] uint64_t serial() const { return serial_; }

    void upload(View bytes, size_t offset = 0);
    [[nodiscard]] Bytes download() const { return download(0, size_); }
    [[nodiscard]] Bytes download(size_t offset, size_t size) const;

    void fill(uint64_t seed) { upload(pattern(size_, seed)); }
    [[nodiscard]] bool has_pattern(uint64_t seed) const { return test::has_pattern(download(), seed); }
    void check_pattern(uint64_t seed, Where where = {}) const {
        test::check_pattern(download(), seed, where);
    }
    [[nodiscard]] bool is_blank() const { return test::is_blank(download()); }

private:
    void allocate(size_t size);
    void reserve_and_map(size_t size);

    cuda::Pointer start_ = 0;
    size_t size_;
    MemoryKind kind_;
    int device_;
    uint64_t serial_ = 0;
    std::vector<size_t> mapping_sizes_;
};

} // namespace ibx::test
