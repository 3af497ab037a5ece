// How the simulated adapter reaches the simulated driver's device memory. It stands for the kernel's part
// and for PCIe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ibx::cuda::model {

// One adapter's hold on the memory that lay behind a range of device addresses when it was made.
class Window {
public:
    virtual ~Window() = default;
    virtual uint64_t start() const = 0;
    // First lands all that this adapter has written to the device.
    virtual void read(uint64_t address, std::byte* to, size_t size) const = 0;
    virtual void write(uint64_t address, const std::byte* from, size_t size) const = 0;
};

class Bus {
public:
    // Device or managed memory, whose pages the kernel cannot pin by itself.
    virtual bool is_gpu_memory(uint64_t address) = 0;
    // Through the peer-memory module, and through a dmabuf. Each gives null and sets errno if it cannot.
    virtual std::unique_ptr<Window> pin(int adapter, uint64_t address, size_t size) = 0;
    virtual std::unique_ptr<Window> attach(int adapter, int dmabuf, uint64_t offset, size_t size) = 0;

protected:
    ~Bus() = default;
};

extern "C" Bus* ibx_sim_cuda_bus();

} // namespace ibx::cuda::model
