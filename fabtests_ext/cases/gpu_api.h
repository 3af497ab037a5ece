// What the cases of GPU memory share. Those of the API pass their descriptors themselves, as applications do.
#pragma once

#include "cases/common.h"
#include "harness/gpu.h"

#include <list>

namespace ibx::test::gpu_api {

// These came after libfabric 1.17, whose headers the tests are built against.
constexpr int kCudaPermitted = 10;
constexpr int kSharedMemoryPermitted = 11;
constexpr uint64_t kDmabufFlag = uint64_t{1} << 40;
struct Dmabuf {
    int fd;
    uint64_t offset;
    size_t length;
    void* base_address;
};

constexpr uint64_t kRemoteRights = FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kAllRights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | kRemoteRights;
// A source of up to 4 KiB is copied to the host first.
constexpr size_t kSizes[] = {kSmall, 4 * kKiB, 4 * kKiB + 1, kLarge};

constexpr Options kWithoutDescriptors{.more_caps = FI_HMEM};
constexpr Options kWithDescriptors{.more_caps = FI_HMEM, .mr_mode = kProviderKeys | FI_MR_HMEM};

// The simulated driver starts and ends with no counts, faults or changed settings.
class NeedsGpu : public testing::Test {
protected:
    void SetUp() override;
    void TearDown() override;
};

class NeedsSimulatedGpu : public NeedsGpu {
protected:
    void SetUp() override;
};

// Only the models are known to have GPUDirect RDMA, and count what it moves.
class NeedsGpuDirect : public NeedsSimulatedGpu {
protected:
    void SetUp() override;
};
bool has_modelled_gpudirect();

using Environment = std::vector<std::pair<const char*, const char*>>;

// For what the provider or a model reads only once. The body must capture by value.
template <class Body>
void in_fresh_process(const Environment& environment, Body body) {
    std::list<Setting> settings;
    for (const auto& [name, value] : environment) settings.emplace_back(name, value);
    Child([body](Pipe&) { body(); }).join();
}

// An older library refuses a later version, yet the provider goes by the one that its fabric is opened with.
Info answer_to(const fi_info* hints, uint32_t version);

template <class Value>
int set_option(Node& node, int name, Value value) {
    return fi_setopt(&node.ep()->fid, FI_OPT_ENDPOINT, name, &value, sizeof value);
}

template <class Value>
Value get_option(Node& node, int name) {
    Value value{};
    size_t size = sizeof value;
    check(fi_getopt(&node.ep()->fid, FI_OPT_ENDPOINT, name, &value, &size));
    require(size == sizeof value, "the option has its type's size");
    return value;
}

using Preparation = std::function<void(Node&)>;
void forbid_cuda(Node& node);

// Two FI_EP_RDM endpoints on a domain each, which may be given options before fi_enable.
struct Ends {
    explicit Ends(const Options& options, const Preparation& prepare = {});
    Ends(const Info& info, const Options& options, const Preparation& prepare = {});

    [[nodiscard]] uint64_t total(const char* name) const { return a.statistic(name) + b.statistic(name); }

    Node a;
    Node b;
    fi_addr_t to_a;
    fi_addr_t to_b;
};

struct Registered : Region {
    void* descriptor = nullptr;
};

int try_register(Node& node, const fi_mr_attr& attributes, uint64_t flags, Registered& region);
// As FI_HMEM_CUDA, under a key that is not in use unless one is given.
Registered register_on_gpu(Node& node, Buffer memory, uint64_t access = kAllRights,
                           std::optional<uint64_t> key = {}, Where where = {});
int try_register(Node& node, const Dmabuf& dmabuf, Registered& region);
// Of whole pages. None if the driver cannot make one.
Fd export_dmabuf(const DeviceBuffer& buffer);

// Memory with the descriptor that a call is to pass for it.
struct Operand {
    Operand(Buffer memory, void* descriptor = nullptr)
        : data(memory.data()), size(memory.size()), descriptor(descriptor) {}
    Operand(Bytes& memory) : Operand(Buffer(memory)) {}
    Operand(const DeviceBuffer& memory) : Operand(memory.span()) {}

    uint8_t* data;
    size_t size;
    void* descriptor;
};

// A device buffer that one endpoint has registered.
struct GpuWindow : DeviceBuffer {
    GpuWindow(Node& node, size_t size, MemoryKind kind = MemoryKind::plain, int device = 0)
        : DeviceBuffer(size, kind, device), region(register_on_gpu(node, span())) {}

    [[nodiscard]] Operand operand() const { return {span(), region.descriptor}; }

    Registered region;
    Remote remote = region.remote;
};

Operation start_send(Node& node, fi_addr_t to, Operand message, uint64_t tag = 1);
Operation start_receive(Node& node, Operand buffer, uint64_t tag = 1);
Operation start_write(Node& node, fi_addr_t to, Operand source, Remote target, uint64_t flags = 0);
Operation start_read(Node& node, fi_addr_t from, Operand sink, Remote source);

// From a to b, and waits for both.
void move_message(Ends& ends, Operand from, Operand to, Where where = {});
// The same by a write with CQ data, whose completion at b promises that the GPU can see the bytes.
void move_by_write(Ends& ends, Operand from, Remote to, Where where = {});
// Checked messages, writes and reads of each of kSizes between registered device buffers.
void move_every_way(Ends& ends, MemoryKind kind = MemoryKind::plain, int device = 0);

} // namespace ibx::test::gpu_api
