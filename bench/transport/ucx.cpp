// UCX's tag, RMA and atomic interfaces, single-threaded. UCX_TLS chooses the transports beneath.
#include <ucp/api/ucp.h>

#include <array>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "transport/transport.h"

namespace ibx::bench {
namespace {

constexpr ucp_tag_t kExactTag = ~ucp_tag_t{0};

[[noreturn]] void fail(const char* call, ucs_status_t status) {
    throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

void check(const char* call, ucs_status_t status) {
    if (status != UCS_OK) fail(call, status);
}

class UcxTransport final : public Transport {
public:
    explicit UcxTransport(Bytes memory) : memory_(memory) {
        const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                  .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
        check("ucp_init", ucp_init(&params, nullptr, &context_));
    }

    ~UcxTransport() override {
        if (region_ != nullptr) ucp_mem_unmap(context_, region_);
        ucp_cleanup(context_);
    }

    bool supports(Feature /*feature*/) const override { return true; }
    std::unique_ptr<Endpoint> open_endpoint() override;

    ucp_context_h context() const { return context_; }

    // UCX goes on without its CUDA module if that does not load, and would then crash or stage every message.
    void require_cuda_ipc() const {
        char* text = nullptr;
        size_t length = 0;
        FILE* report = open_memstream(&text, &length);
        if (report == nullptr) throw std::bad_alloc();
        ucp_context_print_info(context_, report);
        std::fclose(report);
        const std::unique_ptr<char, void (*)(void*)> resources(text, std::free);
        if (std::strstr(text, "cuda_copy/") != nullptr && std::strstr(text, "cuda_ipc/") != nullptr) return;
        throw std::runtime_error(
            "UCX lacks its cuda_copy and cuda_ipc transports; install conda-forge's ucx and cuda-cudart on "
            "the "
            "GPU's host, and see `UCX_MODULE_LOG_LEVEL=debug ucx_info -d`");
    }

    // The base address, followed by the packed key.
    std::string window() {
        const ucp_mem_map_params_t params{
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            .address = memory_.data(),
            .length = memory_.size()};
        if (region_ == nullptr) check("ucp_mem_map", ucp_mem_map(context_, &params, &region_));
        void* key = nullptr;
        size_t length = 0;
        check("ucp_rkey_pack", ucp_rkey_pack(context_, region_, &key, &length));
        std::string window = pack(reinterpret_cast<uint64_t>(memory_.data()));
        window.append(static_cast<const char*>(key), length);
        ucp_rkey_buffer_release(key);
        return window;
    }

private:
    Bytes memory_;
    ucp_context_h context_ = nullptr;
    ucp_mem_h region_ = nullptr;
};

class UcxEndpoint final : public Endpoint {
public:
    explicit UcxEndpoint(UcxTransport& transport) : transport_(transport) {
        const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SINGLE};
        check("ucp_worker_create", ucp_worker_create(transport.context(), &params, &worker_));

        transmit_.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        transmit_.user_data = this;
        receive_ = transmit_;
        transmit_.cb.send = on_transmitted;
        receive_.cb.recv = on_received;
    }

    ~UcxEndpoint() override {
        if (key_ != nullptr) ucp_rkey_destroy(key_);
        ucp_worker_destroy(worker_);
    }

    std::string address() override {
        ucp_address_t* name = nullptr;
        size_t length = 0;
        check("ucp_worker_get_address", ucp_worker_get_address(worker_, &name, &length));
        std::string address(reinterpret_cast<const char*>(name), length);
        ucp_worker_release_address(worker_, name);
        return address;
    }

    void connect(const std::string& address) override {
        const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                     .address = reinterpret_cast<const ucp_address_t*>(address.data())};
        check("ucp_ep_create", ucp_ep_create(worker_, &params, &peer_));
    }

    std::string expose() override { return transport_.window(); }

    void attach(const std::string& window) override {
        if (key_ != nullptr) ucp_rkey_destroy(key_);
        base_ = unpack<uint64_t>(window);
        check("ucp_ep_rkey_unpack", ucp_ep_rkey_unpack(peer_, window.data() + sizeof base_, &key_));
    }

    bool try_send(Bytes message, Tag tag, SendMode mode) override {
        // A synchronous send is UCX's only one that completes on the peer's word.
        const auto send = mode == SendMode::Delivered ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx;
        return started(pending_transmits_,
                       send(peer_, message.data(), message.size(), bits(tag), &transmit_));
    }

    bool try_receive(Bytes buffer, Tag tag) override {
        return started(pending_receives_, ucp_tag_recv_nbx(worker_, buffer.data(), buffer.size(), bits(tag),
                                                           kExactTag, &receive_));
    }

    bool try_gather(Fragments message, Tag tag) override {
        const ucp_request_param_t param = with_type(transmit_, ucp_dt_make_iov());
        return started(pending_transmits_,
                       ucp_tag_send_nbx(peer_, keep(message, gathered_), message.size(), bits(tag), &param));
    }

    bool try_scatter(Fragments buffer, Tag tag) override {
        const ucp_request_param_t param = with_type(receive_, ucp_dt_make_iov());
        return started(pending_receives_, ucp_tag_recv_nbx(worker_, keep(buffer, scattered_), buffer.size(),
                                                           bits(tag), kExactTag, &param));
    }

    bool try_write(Bytes source, size_t offset) override {
        return started(pending_transmits_,
                       ucp_put_nbx(peer_, source.data(), source.size(), base_ + offset, key_, &transmit_));
    }

    bool try_read(Bytes sink, size_t offset) override {
        return started(pending_transmits_,
                       ucp_get_nbx(peer_, sink.data(), sink.size(), base_ + offset, key_, &transmit_));
    }

    bool try_fetch_add(const uint64_t& addend, uint64_t& previous, size_t offset) override {
        ucp_request_param_t param = with_type(transmit_, ucp_dt_make_contig(sizeof addend));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = &previous;
        return started(pending_transmits_,
                       ucp_atomic_op_nbx(peer_, UCP_ATOMIC_OP_ADD, &addend, 1, base_ + offset, key_, &param));
    }

    void flush() override { started(pending_transmits_, ucp_ep_flush_nbx(peer_, &transmit_)); }

    void progress() override {
        ucp_worker_progress(worker_);
        check("an operation", failure_);
    }

private:
    using FragmentList = std::array<ucp_dt_iov_t, kMaxFragments>;

    static ucp_tag_t bits(Tag tag) { return static_cast<ucp_tag_t>(tag); }

    static ucp_request_param_t with_type(ucp_request_param_t param, ucp_datatype_t type) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = type;
        return param;
    }

    // UCX reads the list until the operation ends.
    static ucp_dt_iov_t* keep(Fragments fragments, FragmentList& list) {
        for (size_t i = 0; i < fragments.size(); ++i) list[i] = {fragments[i].iov_base, fragments[i].iov_len};
        return list.data();
    }

    // UCX queues what it cannot send, so it is never busy.
    static bool started(size_t& pending, ucs_status_ptr_t request) {
        if (request == nullptr) return true;
        if (UCS_PTR_IS_ERR(request)) fail("starting an operation", UCS_PTR_STATUS(request));
        ++pending;
        return true;
    }

    void finish(size_t& pending, void* request, ucs_status_t status) {
        if (status != UCS_OK) failure_ = status;
        --pending;
        ucp_request_free(request);
    }

    static void on_transmitted(void* request, ucs_status_t status, void* context) {
        auto& self = *static_cast<UcxEndpoint*>(context);
        self.finish(self.pending_transmits_, request, status);
    }

    static void on_received(void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* context) {
        auto& self = *static_cast<UcxEndpoint*>(context);
        self.finish(self.pending_receives_, request, status);
    }

    UcxTransport& transport_;
    ucp_worker_h worker_ = nullptr;
    ucp_ep_h peer_ = nullptr;
    ucp_rkey_h key_ = nullptr;
    uint64_t base_ = 0;
    ucs_status_t failure_ = UCS_OK;
    ucp_request_param_t transmit_{};
    ucp_request_param_t receive_{};
    FragmentList gathered_{};
    FragmentList scattered_{};
};

std::unique_ptr<Endpoint> UcxTransport::open_endpoint() { return std::make_unique<UcxEndpoint>(*this); }

} // namespace

std::string library_version() { return std::string("UCX ") + ucp_get_version_string(); }

std::unique_ptr<Transport> open_transport(const TransportOptions& options, Bytes memory) {
    if (!options.device.empty()) setenv("UCX_NET_DEVICES", (options.device + ":1").c_str(), 0);
    auto transport = std::make_unique<UcxTransport>(memory);
    if (options.memory == Memory::Cuda) transport->require_cuda_ipc();
    return transport;
}

} // namespace ibx::bench
