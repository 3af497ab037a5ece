// Any libfabric provider with reliable datagram endpoints, opened the way MPI opens it.
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <stdexcept>
#include <vector>

#include "transport/transport.h"

namespace ibx::bench {
namespace {

constexpr size_t kMaxOperations = 4096;
constexpr size_t kCompletionBatch = 64;

struct CloseFid {
    template <class Object>
    void operator()(Object* object) const {
        fi_close(&object->fid);
    }
};
template <class Object>
using Fid = std::unique_ptr<Object, CloseFid>;
using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

[[noreturn]] void fail(const char* call, ssize_t result) {
    throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

void check(const char* call, ssize_t result) {
    if (result < 0) fail(call, result);
}

bool accepted(const char* call, ssize_t result) {
    if (result == 0) return true;
    if (result != -FI_EAGAIN) fail(call, result);
    return false;
}

template <class Object, class Open>
Fid<Object> open_fid(const char* call, Open open) {
    Object* object = nullptr;
    check(call, open(&object));
    return Fid<Object>(object);
}

Info query(const TransportOptions& options, uint64_t caps, int extra_mr_mode) {
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->caps = options.memory == Memory::Cuda ? caps | FI_HMEM : caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = options.thread_safe ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | extra_mr_mode;
    hints->fabric_attr->prov_name = strdup(options.provider.c_str());
    if (!options.device.empty()) hints->domain_attr->name = strdup(options.device.c_str());

    fi_info* found = nullptr;
    fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints.get(), &found);
    return {found, fi_freeinfo};
}

// Prefers an entry that takes NULL descriptors, then the one with the most capabilities.
Info choose_info(const TransportOptions& options) {
    for (const int mr_mode : {0, FI_MR_LOCAL}) {
        for (const uint64_t caps : {FI_TAGGED | FI_RMA | FI_ATOMIC, FI_TAGGED | FI_RMA, FI_TAGGED}) {
            if (Info info = query(options, caps, mr_mode)) return info;
        }
    }
    throw std::runtime_error("libfabric has no provider '" + options.provider + "' with tagged messages" +
                             (options.memory == Memory::Cuda ? " in unregistered GPU memory" : "") +
                             "; see fi_info -l and FI_PROVIDER_PATH");
}

struct Window {
    uint64_t base;
    uint64_t key;
};

class FabricTransport final : public Transport {
public:
    FabricTransport(const TransportOptions& options, Bytes memory)
        : info_(choose_info(options)), memory_(memory) {
        fabric_ = open_fid<fid_fabric>("fi_fabric",
                                       [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
        domain_ = open_fid<fid_domain>(
            "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
    }

    bool supports(Feature feature) const override {
        if (feature == Feature::Rma) return (info_->caps & FI_RMA) != 0;
        if (feature == Feature::Atomics) return (info_->caps & FI_ATOMIC) != 0;
        return true;
    }

    std::unique_ptr<Endpoint> open_endpoint() override;

    fi_info* info() const { return info_.get(); }
    fid_domain* domain() const { return domain_.get(); }
    void* descriptor() { return has_mr_mode(FI_MR_LOCAL) ? fi_mr_desc(region()) : nullptr; }

    Window window() {
        const auto base = reinterpret_cast<uint64_t>(memory_.data());
        return {has_mr_mode(FI_MR_VIRT_ADDR) ? base : 0, fi_mr_key(region())};
    }

private:
    bool has_mr_mode(int bit) const { return (info_->domain_attr->mr_mode & bit) != 0; }

    fid_mr* region() {
        constexpr uint64_t kAccess =
            FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        if (!region_) {
            region_ = open_fid<fid_mr>("fi_mr_reg", [&](auto out) {
                return fi_mr_reg(domain(), memory_.data(), memory_.size(), kAccess, 0, 1, 0, out, nullptr);
            });
        }
        return region_.get();
    }

    Info info_;
    Bytes memory_;
    Fid<fid_fabric> fabric_;
    Fid<fid_domain> domain_;
    Fid<fid_mr> region_;
};

class FabricEndpoint final : public Endpoint {
public:
    explicit FabricEndpoint(FabricTransport& transport)
        : transport_(transport), inject_size_(transport.info()->tx_attr->inject_size) {
        descriptors_.fill(transport.descriptor());
        for (size_t i = 0; i < kMaxOperations; ++i) free_contexts_[i] = &contexts_[i];

        fid_domain* domain = transport.domain();
        fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_TAGGED};
        fi_av_attr av_attr{.type = transport.info()->domain_attr->av_type};
        cq_ = open_fid<fid_cq>("fi_cq_open",
                               [&](auto out) { return fi_cq_open(domain, &cq_attr, out, nullptr); });
        av_ = open_fid<fid_av>("fi_av_open",
                               [&](auto out) { return fi_av_open(domain, &av_attr, out, nullptr); });
        ep_ = open_fid<fid_ep>("fi_endpoint",
                               [&](auto out) { return fi_endpoint(domain, transport.info(), out, nullptr); });
        check("fi_ep_bind", fi_ep_bind(ep_.get(), &cq_->fid, FI_TRANSMIT | FI_RECV));
        check("fi_ep_bind", fi_ep_bind(ep_.get(), &av_->fid, 0));
        check("fi_enable", fi_enable(ep_.get()));
    }

    std::string address() override {
        std::array<char, 256> name{};
        size_t length = name.size();
        check("fi_getname", fi_getname(&ep_->fid, name.data(), &length));
        return {name.data(), length};
    }

    void connect(const std::string& address) override {
        if (fi_av_insert(av_.get(), address.c_str(), 1, &peer_, 0, nullptr) != 1) {
            throw std::runtime_error("fi_av_insert refused the peer's address");
        }
    }

    std::string expose() override { return pack(transport_.window()); }
    void attach(const std::string& window) override { window_ = unpack<Window>(window); }

    bool try_send(Bytes message, Tag tag, SendMode mode) override {
        if (mode != SendMode::Fastest) [[unlikely]] {
            return try_send_with_flags(message, tag, mode);
        }
        if (message.size() > inject_size_) return try_send_in_place(message, tag);
        return accepted("fi_tinject",
                        fi_tinject(ep_.get(), message.data(), message.size(), peer_, bits(tag)));
    }

    bool try_reported_send(Bytes message, Tag tag) override { return try_send_in_place(message, tag); }

    bool try_receive(Bytes buffer, Tag tag) override {
        return started("fi_trecv", pending_receives_,
                       fi_trecv(ep_.get(), buffer.data(), buffer.size(), descriptors_[0], FI_ADDR_UNSPEC,
                                bits(tag), 0, next_context()));
    }

    bool try_gather(Fragments message, Tag tag) override {
        return started("fi_tsendv", pending_transmits_,
                       fi_tsendv(ep_.get(), message.data(), descriptors_.data(), message.size(), peer_,
                                 bits(tag), next_context()));
    }

    bool try_scatter(Fragments buffer, Tag tag) override {
        return started("fi_trecvv", pending_receives_,
                       fi_trecvv(ep_.get(), buffer.data(), descriptors_.data(), buffer.size(), FI_ADDR_UNSPEC,
                                 bits(tag), 0, next_context()));
    }

    bool try_write(Bytes source, size_t offset) override {
        return try_write_at(FI_DELIVERY_COMPLETE, source, offset);
    }

    bool try_transmit_write(Bytes source, size_t offset) override {
        return try_write_at(FI_TRANSMIT_COMPLETE, source, offset);
    }

    bool try_read(Bytes sink, size_t offset) override {
        return started("fi_read", pending_transmits_,
                       fi_read(ep_.get(), sink.data(), sink.size(), descriptors_[0], peer_,
                               window_.base + offset, window_.key, next_context()));
    }

    bool try_fetch_add(const uint64_t& addend, uint64_t& previous, size_t offset) override {
        return started(
            "fi_fetch_atomic", pending_transmits_,
            fi_fetch_atomic(ep_.get(), &addend, 1, descriptors_[0], &previous, descriptors_[0], peer_,
                            window_.base + offset, window_.key, FI_UINT64, FI_SUM, next_context()));
    }

    void progress() override {
        const ssize_t count = fi_cq_read(cq_.get(), completions_.data(), completions_.size());
        if (count == -FI_EAGAIN) return;
        if (count < 0) fail_with_completion(count);
        for (const fi_cq_tagged_entry& entry : std::span(completions_.data(), count)) {
            --((entry.flags & FI_RECV) != 0 ? pending_receives_ : pending_transmits_);
            free_contexts_[pending_receives_ + pending_transmits_] = entry.op_context;
        }
    }

private:
    static uint64_t bits(Tag tag) { return static_cast<uint64_t>(tag); }

    // The free contexts are a stack whose top moves with the number of pending operations.
    void* next_context() const { return free_contexts_[pending_receives_ + pending_transmits_]; }

    static bool started(const char* call, size_t& pending, ssize_t result) {
        if (!accepted(call, result)) return false;
        ++pending;
        return true;
    }

    [[gnu::always_inline]] bool try_write_at(uint64_t level, Bytes source, size_t offset) {
        const iovec local{source.data(), source.size()};
        const fi_rma_iov remote{window_.base + offset, source.size(), window_.key};
        const fi_msg_rma request{&local, descriptors_.data(), 1, peer_, &remote, 1, next_context(), 0};
        return started("fi_writemsg", pending_transmits_,
                       fi_writemsg(ep_.get(), &request, FI_COMPLETION | level));
    }

    [[gnu::noinline]] bool try_send_in_place(Bytes message, Tag tag) {
        return started("fi_tsend", pending_transmits_,
                       fi_tsend(ep_.get(), message.data(), message.size(), descriptors_[0], peer_, bits(tag),
                                next_context()));
    }

    [[gnu::noinline]] bool try_send_with_flags(Bytes message, Tag tag, SendMode mode) {
        uint64_t flags = FI_COMPLETION;
        if (mode == SendMode::More) flags |= FI_MORE;
        if (mode == SendMode::Delivered) flags |= FI_DELIVERY_COMPLETE;
        const iovec local{message.data(), message.size()};
        const fi_msg_tagged request{&local, descriptors_.data(), 1, peer_, bits(tag), 0, next_context(), 0};
        return started("fi_tsendmsg", pending_transmits_, fi_tsendmsg(ep_.get(), &request, flags));
    }

    [[noreturn, gnu::noinline]] void fail_with_completion(ssize_t result) {
        fi_cq_err_entry error{};
        if (result == -FI_EAVAIL && fi_cq_readerr(cq_.get(), &error, 0) == 1)
            fail("an operation", -error.err);
        fail("fi_cq_read", result);
    }

    FabricTransport& transport_;
    size_t inject_size_;
    fi_addr_t peer_ = FI_ADDR_UNSPEC;
    Window window_{};
    std::array<void*, kMaxFragments> descriptors_{};
    std::vector<fi_context2> contexts_{kMaxOperations};
    Fid<fid_cq> cq_;
    Fid<fid_av> av_;
    Fid<fid_ep> ep_;
    std::array<fi_cq_tagged_entry, kCompletionBatch> completions_{};
    std::array<void*, kMaxOperations> free_contexts_{};
};

std::unique_ptr<Endpoint> FabricTransport::open_endpoint() { return std::make_unique<FabricEndpoint>(*this); }

} // namespace

std::string library_version() {
    return "libfabric " + std::to_string(FI_MAJOR(fi_version())) + "." +
           std::to_string(FI_MINOR(fi_version()));
}

std::unique_ptr<Transport> open_transport(const TransportOptions& options, Bytes memory) {
    return std::make_unique<FabricTransport>(options, memory);
}

} // namespace ibx::bench
