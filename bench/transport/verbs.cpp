// The floor: one RC queue pair on registered memory, with no header, matching or flow control.
// Messages land in the order their receives were posted, whatever the tag.
#include <infiniband/verbs.h>

#include <array>
#include <bit>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "transport/transport.h"

namespace ibx::bench {
namespace {

constexpr uint8_t kPort = 1;
constexpr uint32_t kQueueDepth = 256;
constexpr uint32_t kInlineSize = 128;
constexpr uint32_t kSignalEvery = 64;
constexpr uint8_t kReadDepth = 16;
constexpr int kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

template <class Object>
using Handle = std::unique_ptr<Object, int (*)(Object*)>;

[[noreturn]] void fail(const char* call, int error) {
    throw std::system_error(error, std::generic_category(), call);
}

void check(const char* call, int error) {
    if (error != 0) fail(call, error);
}

template <class Object>
Handle<Object> own(const char* call, Object* object, int (*destroy)(Object*)) {
    if (object == nullptr) fail(call, errno);
    return {object, destroy};
}

Handle<ibv_context> open_device(const std::string& name) {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                    ibv_free_device_list);
    for (ibv_device* device : std::span(list.get(), count)) {
        if (name.empty() || name == ibv_get_device_name(device)) {
            return own("ibv_open_device", ibv_open_device(device), ibv_close_device);
        }
    }
    throw std::runtime_error("no RDMA adapter '" + name + "'; see ibv_devices");
}

// The last GID is the routable one on RoCE, and the only one on InfiniBand.
ibv_gid_entry choose_gid(ibv_context* device, const ibv_port_attr& port) {
    ibv_gid_entry chosen{};
    for (int index = 0; index < port.gid_tbl_len; ++index) {
        ibv_gid_entry entry{};
        if (ibv_query_gid_ex(device, kPort, index, &entry, 0) != 0) break;
        chosen = entry;
    }
    return chosen;
}

struct Address {
    ibv_gid gid;
    uint32_t queue_pair;
    uint16_t lid;
};

struct Window {
    uint64_t base;
    uint32_t key;
};

// The wr_id of a signalled send: its completion frees `slots`, and may end an operation.
struct Signal {
    uint32_t slots;
    uint32_t operations;
};

class VerbsEndpoint final : public Endpoint {
public:
    explicit VerbsEndpoint(ibv_mr& region)
        : region_(region),
          cq_(own("ibv_create_cq", ibv_create_cq(region.context, 2 * kQueueDepth, nullptr, nullptr, 0),
                  ibv_destroy_cq)),
          qp_(create_queue_pair()) {
        check("ibv_query_port", ibv_query_port(region.context, kPort, &port_));
        gid_ = choose_gid(region.context, port_);
        modify({.qp_state = IBV_QPS_INIT, .qp_access_flags = kRemoteAccess, .port_num = kPort},
               IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    }

    std::string address() override { return pack(Address{gid_.gid, qp_->qp_num, port_.lid}); }

    void connect(const std::string& address) override {
        const auto peer = unpack<Address>(address);
        const ibv_ah_attr path{
            .grh = {.dgid = peer.gid, .sgid_index = static_cast<uint8_t>(gid_.gid_index), .hop_limit = 64},
            .dlid = peer.lid,
            .is_global = port_.link_layer == IBV_LINK_LAYER_ETHERNET,
            .port_num = kPort};
        modify({.qp_state = IBV_QPS_RTR,
                .path_mtu = port_.active_mtu,
                .dest_qp_num = peer.queue_pair,
                .ah_attr = path,
                .max_dest_rd_atomic = kReadDepth,
                .min_rnr_timer = 1},
               IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                   IBV_QP_MIN_RNR_TIMER);
        modify(
            {.qp_state = IBV_QPS_RTS,
             .max_rd_atomic = kReadDepth,
             .timeout = 18,
             .retry_cnt = 7,
             .rnr_retry = 7},
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    }

    std::string expose() override {
        return pack(Window{reinterpret_cast<uint64_t>(region_.addr), region_.rkey});
    }
    void attach(const std::string& window) override { window_ = unpack<Window>(window); }

    bool try_send(Bytes message, Tag /*tag*/, SendMode mode) override {
        ibv_sge piece = locate(message.data(), message.size());
        ibv_send_wr request = describe(IBV_WR_SEND, &piece, 1);
        const bool inlined = message.size() <= kInlineSize;
        if (inlined) request.send_flags = IBV_SEND_INLINE;
        return try_post(request, !inlined || mode == SendMode::Delivered);
    }

    bool try_receive(Bytes buffer, Tag /*tag*/) override {
        ibv_sge piece = locate(buffer.data(), buffer.size());
        return try_post_receive(&piece, 1);
    }

    bool try_gather(Fragments message, Tag /*tag*/) override {
        auto pieces = locate(message);
        ibv_send_wr request = describe(IBV_WR_SEND, pieces.data(), message.size());
        return try_post(request, true);
    }

    bool try_scatter(Fragments buffer, Tag /*tag*/) override {
        auto pieces = locate(buffer);
        return try_post_receive(pieces.data(), buffer.size());
    }

    bool try_write(Bytes source, size_t offset) override {
        return try_rdma(IBV_WR_RDMA_WRITE, source, offset);
    }
    bool try_read(Bytes sink, size_t offset) override { return try_rdma(IBV_WR_RDMA_READ, sink, offset); }

    bool try_fetch_add(const uint64_t& addend, uint64_t& previous, size_t offset) override {
        ibv_sge piece = locate(&previous, sizeof previous);
        ibv_send_wr request = describe(IBV_WR_ATOMIC_FETCH_AND_ADD, &piece, 1);
        request.wr.atomic = {
            .remote_addr = window_.base + offset, .compare_add = addend, .rkey = window_.key};
        return try_post(request, true);
    }

    void progress() override {
        const int count = ibv_poll_cq(cq_.get(), completions_.size(), completions_.data());
        if (count < 0) fail("ibv_poll_cq", EIO);
        for (const ibv_wc& completion : std::span(completions_.data(), count)) {
            if (completion.status != IBV_WC_SUCCESS)
                throw std::runtime_error(ibv_wc_status_str(completion.status));
            if (completion.opcode == IBV_WC_RECV) {
                --pending_receives_;
            } else {
                const auto signal = std::bit_cast<Signal>(completion.wr_id);
                used_slots_ -= signal.slots;
                pending_transmits_ -= signal.operations;
            }
        }
    }

private:
    Handle<ibv_qp> create_queue_pair() {
        ibv_qp_init_attr attr{.send_cq = cq_.get(),
                              .recv_cq = cq_.get(),
                              .cap = {kQueueDepth, kQueueDepth, kMaxFragments, kMaxFragments, kInlineSize},
                              .qp_type = IBV_QPT_RC};
        return own("ibv_create_qp", ibv_create_qp(region_.pd, &attr), ibv_destroy_qp);
    }

    void modify(ibv_qp_attr attr, int mask) {
        check("ibv_modify_qp", ibv_modify_qp(qp_.get(), &attr, mask | IBV_QP_STATE));
    }

    ibv_sge locate(const void* start, size_t length) const {
        return {reinterpret_cast<uint64_t>(start), static_cast<uint32_t>(length), region_.lkey};
    }

    std::array<ibv_sge, kMaxFragments> locate(Fragments fragments) const {
        std::array<ibv_sge, kMaxFragments> pieces{};
        for (size_t i = 0; i < fragments.size(); ++i) {
            pieces[i] = locate(fragments[i].iov_base, fragments[i].iov_len);
        }
        return pieces;
    }

    // Sets only what the driver reads: clearing the whole request would raise the floor.
    static ibv_send_wr describe(ibv_wr_opcode opcode, ibv_sge* pieces, size_t count) {
        ibv_send_wr request;
        request.wr_id = 0;
        request.next = nullptr;
        request.sg_list = pieces;
        request.num_sge = static_cast<int>(count);
        request.opcode = opcode;
        request.send_flags = 0;
        return request;
    }

    bool try_rdma(ibv_wr_opcode opcode, Bytes local, size_t offset) {
        ibv_sge piece = locate(local.data(), local.size());
        ibv_send_wr request = describe(opcode, &piece, 1);
        if (opcode == IBV_WR_RDMA_WRITE && local.size() <= kInlineSize) request.send_flags = IBV_SEND_INLINE;
        request.wr.rdma = {window_.base + offset, window_.key};
        return try_post(request, true);
    }

    bool try_post(ibv_send_wr& request, bool awaited) {
        if (used_slots_ == kQueueDepth) return false;
        ++used_slots_;
        if (++unsignalled_ == kSignalEvery || awaited) {
            request.send_flags |= IBV_SEND_SIGNALED;
            request.wr_id = std::bit_cast<uint64_t>(Signal{unsignalled_, awaited});
            unsignalled_ = 0;
            pending_transmits_ += awaited;
        }
        ibv_send_wr* refused = nullptr;
        check("ibv_post_send", ibv_post_send(qp_.get(), &request, &refused));
        return true;
    }

    bool try_post_receive(ibv_sge* pieces, size_t count) {
        if (pending_receives_ == kQueueDepth) return false;
        ibv_recv_wr request{.sg_list = pieces, .num_sge = static_cast<int>(count)};
        ibv_recv_wr* refused = nullptr;
        check("ibv_post_recv", ibv_post_recv(qp_.get(), &request, &refused));
        ++pending_receives_;
        return true;
    }

    ibv_mr& region_;
    Handle<ibv_cq> cq_;
    Handle<ibv_qp> qp_;
    ibv_port_attr port_{};
    ibv_gid_entry gid_{};
    Window window_{};
    uint32_t used_slots_ = 0;
    uint32_t unsignalled_ = 0;
    std::array<ibv_wc, 16> completions_{};
};

class VerbsTransport final : public Transport {
public:
    VerbsTransport(const std::string& device, Bytes memory)
        : device_(open_device(device)),
          domain_(own("ibv_alloc_pd", ibv_alloc_pd(device_.get()), ibv_dealloc_pd)),
          region_(own(
              "ibv_reg_mr",
              ibv_reg_mr(domain_.get(), memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE | kRemoteAccess),
              ibv_dereg_mr)) {}

    bool supports(Feature feature) const override {
        return feature != Feature::Matching && feature != Feature::ManyPeers;
    }

    std::unique_ptr<Endpoint> open_endpoint() override { return std::make_unique<VerbsEndpoint>(*region_); }

private:
    Handle<ibv_context> device_;
    Handle<ibv_pd> domain_;
    Handle<ibv_mr> region_;
};

} // namespace

std::string library_version() { return "libibverbs"; }

std::unique_ptr<Transport> open_transport(const TransportOptions& options, Bytes memory) {
    return std::make_unique<VerbsTransport>(options.device, memory);
}

} // namespace ibx::bench
