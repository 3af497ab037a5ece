#include "cases/gpu_api.h"

namespace ibx::test::gpu_api {
namespace {

void reset_driver() {
    if (simulated_gpu() != nullptr) simulated_gpu()->reset();
}

Options not_enabled(Options options) {
    options.enable = false;
    return options;
}

Operation start_described(Node& node, decltype(fi_writemsg) call, fi_addr_t peer, Operand local,
                          Remote remote, uint64_t flags) {
    const iovec piece{local.data, local.size};
    const fi_rma_iov range{remote.address, local.size, remote.key};
    return node.start([&](Operation context) {
        const fi_msg_rma request{&piece, &local.descriptor, 1, peer, &range, 1, context, local.size};
        return call(node.ep(), &request, flags | FI_COMPLETION);
    });
}

} // namespace

void NeedsGpu::SetUp() {
    SKIP_WITHOUT_GPU();
    reset_driver();
}

void NeedsGpu::TearDown() { reset_driver(); }

void NeedsSimulatedGpu::SetUp() {
    SKIP_WITHOUT_GPU();
    SKIP_WITHOUT_SIMULATED_GPU();
    reset_driver();
}

void NeedsGpuDirect::SetUp() {
    NeedsSimulatedGpu::SetUp();
    if (!IsSkipped() && !has_modelled_gpudirect())
        GTEST_SKIP() << "this needs queue pairs of the simulated InfiniBand adapter";
}

bool has_modelled_gpudirect() {
    return simulated_gpu() != nullptr && variable("IBX_SIM") == "infiniband" && !on_datagrams();
}

Info answer_to(const fi_info* hints, uint32_t version) {
    Info all;
    check(fi_getinfo(std::min(version, fi_version()), nullptr, nullptr, 0, hints, out(all)));
    require(std::strcmp(all->fabric_attr->prov_name, "ibx") == 0, "the provider's name is exactly ibx");
    Info first(fi_dupinfo(all.get()));
    first->fabric_attr->api_version = version;
    return first;
}

void forbid_cuda(Node& node) { check(set_option(node, kCudaPermitted, false)); }

Ends::Ends(const Options& options, const Preparation& prepare)
    : Ends(answer_to(hints_for(options).get(), FI_VERSION(1, 20)), options, prepare) {}

Ends::Ends(const Info& info, const Options& options, const Preparation& prepare)
    : a(std::make_shared<Domain>(Info(fi_dupinfo(info.get()))), not_enabled(options)),
      b(std::make_shared<Domain>(Info(fi_dupinfo(info.get()))), not_enabled(options)) {
    for (Node* node : {&a, &b}) {
        if (prepare) prepare(*node);
        check(fi_enable(node->ep()));
    }
    to_a = b.insert(a.name());
    to_b = a.insert(b.name());
}

int try_register(Node& node, const fi_mr_attr& attributes, uint64_t flags, Registered& region) {
    const int result = fi_mr_regattr(node.domain->domain.get(), &attributes, flags, out(region.mr));
    if (result != 0) return result;
    region.descriptor = fi_mr_desc(region.mr.get());
    size_t size = sizeof region.remote.key;
    if (fi_mr_raw_attr(region.mr.get(), &region.remote.address,
                       reinterpret_cast<uint8_t*>(&region.remote.key), &size, 0) != 0)
        region.remote = {0, fi_mr_key(region.mr.get())};
    return 0;
}

Registered register_on_gpu(Node& node, Buffer memory, uint64_t access, std::optional<uint64_t> key,
                           Where where) {
    const iovec range{memory.data(), memory.size()};
    Registered region;
    check(try_register(node,
                       {.mr_iov = &range,
                        .iov_count = 1,
                        .access = access,
                        .requested_key = key ? *key : node.domain->next_key++,
                        .iface = FI_HMEM_CUDA},
                       0, region),
          where);
    return region;
}

int try_register(Node& node, const Dmabuf& dmabuf, Registered& region) {
    return try_register(node,
                        {.mr_iov = reinterpret_cast<const iovec*>(&dmabuf),
                         .iov_count = 1,
                         .access = kAllRights,
                         .requested_key = node.domain->next_key++,
                         .iface = FI_HMEM_CUDA},
                        kDmabufFlag, region);
}

Fd export_dmabuf(const DeviceBuffer& buffer) {
    const OnDevice scope(buffer.device());
    int fd = -1;
    CUDA_CALL(cuMemGetHandleForAddressRange)
    (&fd, buffer.pointer(), buffer.size(), cuda::kHandleTypeDmabuf, 0);
    return Fd(fd);
}

Operation start_send(Node& node, fi_addr_t to, Operand message, uint64_t tag) {
    return node.start([&](Operation context) {
        return fi_tsend(node.ep(), message.data, message.size, message.descriptor, to, tag, context);
    });
}

Operation start_receive(Node& node, Operand buffer, uint64_t tag) {
    return node.start([&](Operation context) {
        return fi_trecv(node.ep(), buffer.data, buffer.size, buffer.descriptor, FI_ADDR_UNSPEC, tag, 0,
                        context);
    });
}

Operation start_write(Node& node, fi_addr_t to, Operand source, Remote target, uint64_t flags) {
    return start_described(node, fi_writemsg, to, source, target, flags);
}

Operation start_read(Node& node, fi_addr_t from, Operand sink, Remote source) {
    return start_described(node, fi_readmsg, from, sink, source, 0);
}

void move_message(Ends& ends, Operand from, Operand to, Where where) {
    Operation received = start_receive(ends.b, to);
    ends.a.finish(start_send(ends.a, ends.to_b, from), where);
    require(ends.b.finish(received, where).len == from.size, "the whole message arrives", where);
}

void move_by_write(Ends& ends, Operand from, Remote to, Where where) {
    ends.a.finish(start_write(ends.a, ends.to_b, from, to, FI_REMOTE_CQ_DATA), where);
    require(ends.b.finish(nullptr, where).data == from.size, "the write's CQ data arrives", where);
}

void move_every_way(Ends& ends, MemoryKind kind, int device) {
    for (const size_t size : kSizes) {
        SCOPED_TRACE(size);
        GpuWindow here(ends.a, size, kind, device), there(ends.b, size, kind, device);
        here.fill(1);
        move_message(ends, here.operand(), there.operand());
        there.check_pattern(1);
        for (const uint64_t seed : {2, 3}) { // the first may have to learn the key
            here.fill(seed);
            move_by_write(ends, here.operand(), there.remote);
            there.check_pattern(seed);
        }
        there.fill(4);
        ends.a.finish(start_read(ends.a, ends.to_b, here.operand(), there.remote));
        here.check_pattern(4);
    }
}

} // namespace ibx::test::gpu_api
