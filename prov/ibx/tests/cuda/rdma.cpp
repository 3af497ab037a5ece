#include "cuda/rdma.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>

#include "cuda/allocation.h"
#include "cuda/bus.h"
#include "cuda/stream.h"

namespace ibx::cuda::model {
namespace {

constexpr uint64_t kDmabufMagic = 0x6675'6261'6d64'7869;
constexpr unsigned long long kDmabufThroughPcie = 1;

// What the file behind a dmabuf's descriptor begins with. Like a real one, it has the size of its memory.
struct Dmabuf {
    uint64_t magic;
    int64_t pid;
    Pointer start;
    size_t size;
    unsigned long long newest_buffer_id;
};

struct UnseenWrite {
    Device device;
    int adapter;
    std::shared_ptr<Storage> storage;
    std::byte* destination;
    std::vector<std::byte> bytes;
};

std::list<UnseenWrite>& unseen_writes() { return lasting<std::list<UnseenWrite>>(); }

void land(Device device, std::optional<int> adapter) {
    unseen_writes().remove_if([&](const UnseenWrite& write) {
        if (write.device != device || write.adapter != adapter.value_or(write.adapter)) return false;
        std::memcpy(write.destination, write.bytes.data(), write.bytes.size());
        return true;
    });
}

// A range may go past a plain allocation to the ends of its block, as rounding to pages makes it do.
bool adapters_can_reach(Pointer start, size_t size) {
    const Block* block = block_at(start);
    if (!block || size == 0 || !block->covers(start, size)) return false;
    if (block->kind != Kind::vmm) return block->kind == Kind::plain;
    const Allocations mappings = allocations_covering(start, size);
    return !mappings.empty() && std::ranges::all_of(mappings, [&](const auto& mapping) {
        return mapping->rdma_capable && mapping->device == mappings.front()->device;
    });
}

// Reaches the allocations that were there when its range was named. What lies between them reads as poison,
// and writes to it are lost.
class HeldMemory final : public Window {
public:
    HeldMemory(int adapter, Pointer start, size_t size, unsigned long long newest_id)
        : adapter_(adapter), start_(start) {
        const auto first = allocation_at(start);
        auto next = every_allocation().lower_bound(first ? first->start : start);
        for (; next != every_allocation().end() && next->first < start + size; ++next) {
            if (next->second->id <= newest_id) held_.push_back(*next->second);
        }
        ++live().registrations;
    }

    ~HeldMemory() override {
        const Lock lock;
        held_.clear();
        --live().registrations;
    }

    uint64_t start() const override { return start_; }

    void read(uint64_t address, std::byte* to, size_t size) const override {
        const Lock lock;
        counters().bytes_to_adapters += size;
        std::memset(to, kPoison, size);
        each_part(address, size, [&](const Allocation& memory, size_t offset, size_t bytes) {
            land(memory.device, adapter_);
            std::memcpy(to + offset, memory.bytes_at(address + offset), bytes);
        });
    }

    void write(uint64_t address, const std::byte* from, size_t size) const override {
        const Lock lock;
        counters().bytes_from_adapters += size;
        each_part(address, size, [&](const Allocation& memory, size_t offset, size_t bytes) {
            std::byte* destination = memory.bytes_at(address + offset);
            unseen_writes().push_back({memory.device,
                                       adapter_,
                                       memory.storage,
                                       destination,
                                       {from + offset, from + offset + bytes}});
            if (settings().writes_ordered) land(memory.device, adapter_);
        });
    }

private:
    template <typename Visit>
    void each_part(Pointer address, size_t size, Visit visit) const {
        if (is_forked()) return;
        advance_default_streams();
        for (const Allocation& memory : held_) {
            const Pointer first = std::max(address, memory.start);
            const Pointer end = std::min(address + size, memory.end());
            if (first < end) visit(memory, first - address, end - first);
        }
    }

    int adapter_;
    Pointer start_;
    std::vector<Allocation> held_;
};

std::nullptr_t refuse_with(int number) {
    errno = number;
    return nullptr;
}

class Kernel final : public Bus {
    bool is_gpu_memory(uint64_t address) override {
        const Lock lock;
        if (is_forked()) return false;
        const auto allocation = allocation_at(address);
        return is_device_address(address) || (allocation && allocation->kind == Kind::managed);
    }

    std::unique_ptr<Window> pin(int adapter, uint64_t address, size_t size) override {
        const Lock lock;
        if (!settings().rdma || !settings().peer_memory || !adapters_can_reach(address, size))
            return refuse_with(EFAULT);
        ++counters().peer_memory_registrations;
        return std::make_unique<HeldMemory>(adapter, address, size, newest_buffer_id());
    }

    std::unique_ptr<Window> attach(int adapter, int fd, uint64_t offset, size_t size) override {
        const Lock lock;
        if (!settings().dmabuf_import) return refuse_with(EOPNOTSUPP);
        if (fcntl(fd, F_GETFD) < 0) return refuse_with(EBADF);
        Dmabuf dmabuf{};
        if (pread(fd, &dmabuf, sizeof dmabuf, 0) != sizeof dmabuf || dmabuf.magic != kDmabufMagic ||
            dmabuf.pid != getpid() || offset > dmabuf.size || size > dmabuf.size - offset)
            return refuse_with(EINVAL);
        ++counters().dmabuf_registrations;
        return std::make_unique<HeldMemory>(adapter, dmabuf.start + offset, size, dmabuf.newest_buffer_id);
    }
};

Result make_dmabuf(int* descriptor, Pointer start, size_t size) {
    const Dmabuf dmabuf{kDmabufMagic, getpid(), start, size, newest_buffer_id()};
    const int fd = memfd_create("simulated-dmabuf", MFD_CLOEXEC);
    if (fd < 0) return error::kOutOfMemory;
    if (pwrite(fd, &dmabuf, sizeof dmabuf, 0) != sizeof dmabuf || ftruncate(fd, off_t(size)) != 0) {
        close(fd);
        return error::kOutOfMemory;
    }
    ++counters().dmabufs;
    return give(descriptor, fd);
}

} // namespace

void land_writes_to(Device device) { land(device, std::nullopt); }

void supersede_unseen_writes(std::span<const std::byte> written) {
    for (UnseenWrite& write : unseen_writes()) {
        const auto* first = std::max<const std::byte*>(write.destination, written.data());
        const auto* end = std::min<const std::byte*>(write.destination + write.bytes.size(),
                                                     written.data() + written.size());
        if (first < end) std::copy(first, end, write.bytes.begin() + (first - write.destination));
    }
}

Bus* ibx_sim_cuda_bus() { return &lasting<Kernel>(); }

} // namespace ibx::cuda::model

namespace ibx::cuda {

using namespace model;

Result cuMemGetHandleForAddressRange(void* handle, Pointer start, size_t size, int type,
                                     unsigned long long flags) {
    return serve_in_context(__func__, [&](ContextObject&) {
        if (!handle || type != kHandleTypeDmabuf || flags > kDmabufThroughPcie) return error::kInvalidValue;
        if (!settings().dmabuf || flags == kDmabufThroughPcie) return error::kNotSupported;
        if ((start | size) % getpagesize() != 0 || !adapters_can_reach(start, size))
            return error::kInvalidValue;
        return make_dmabuf(static_cast<int*>(handle), start, size);
    });
}

Result cuFlushGPUDirectRDMAWrites(int target, int scope) {
    return serve_in_context(__func__, [&](const ContextObject& context) {
        note_gpu_work("cuFlushGPUDirectRDMAWrites");
        if (target != kFlushCurrentContext ||
            (scope != value::kFlushToOwner && scope != value::kFlushToAllDevices))
            return error::kInvalidValue;
        if (!settings().host_can_flush) return error::kNotSupported;
        ++counters().flushes;
        land_writes_to(context.device);
        return kSuccess;
    });
}

} // namespace ibx::cuda
