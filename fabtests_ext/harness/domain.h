// Discovery, addresses, domains and memory regions.
#pragma once

#include "harness/payload.h"

#include <rdma/fi_domain.h>
#include <rdma/fi_eq.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>

namespace ibx::test {

constexpr uint32_t kApiVersion = FI_VERSION(1, 17);

// The two ways to name remote memory that consumers use.
constexpr int kProviderKeys = FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED;
constexpr int kApplicationKeys = 0;

struct Address {
    sockaddr_storage storage{};

    // A numeric IPv4 or IPv6 address.
    static Address parse(const char* host, uint16_t port);
    static Address of(fid* object);

    // What a stranger knows of it.
    [[nodiscard]] Address without_token() const;
    [[nodiscard]] Address with_port(uint16_t number) const;

    [[nodiscard]] size_t size() const;
    [[nodiscard]] std::string host() const;
    [[nodiscard]] uint16_t port() const;
    [[nodiscard]] std::string text() const { return host() + " port " + std::to_string(port()); }
};

// What to ask the provider for. Meant for designated initialisers, and may be captured by a Child.
struct Options {
    fi_ep_type type = FI_EP_RDM;
    uint64_t caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
    uint64_t more_caps = 0;
    int mr_mode = kProviderKeys;
    fi_threading threading = FI_THREAD_DOMAIN;
    fi_progress progress = FI_PROGRESS_MANUAL;
    fi_av_type av_type = FI_AV_TABLE;
    uint64_t order = FI_ORDER_SAS;
    uint64_t tx_flags = 0;
    uint64_t rx_flags = 0;
    size_t tx_size = 0;
    size_t rx_size = 0;
    fi_cq_format cq_format = FI_CQ_FORMAT_TAGGED;
    size_t cq_size = 0;
    fi_wait_obj wait = FI_WAIT_NONE;
    bool selective = false;
    // Binds a counter for each of these: FI_SEND, FI_RECV, FI_READ, FI_WRITE and the remote two.
    uint64_t counted = 0;
    Address source{};
    // Authorization keys. The text must be a literal.
    const char* endpoint_key = nullptr;
    const char* domain_key = nullptr;
    uint64_t tx_completion_order = 0;
    // False leaves fi_enable() to the test.
    bool enable = true;
};

Info hints_for(const Options& options);
// The provider's first answer. Fails unless it is ibx itself, with no utility provider on top.
Info first_info(const fi_info* hints, const char* node = nullptr, const char* service = nullptr,
                uint64_t flags = 0);

// How a peer names a place in a region.
struct Remote {
    uint64_t address = 0;
    uint64_t key = 0;

    Remote operator+(uint64_t offset) const { return {address + offset, key}; }
};

struct Region {
    Owned<fid_mr> mr;
    Remote remote;
};

struct Domain {
    explicit Domain(Info chosen);

    Region expose(Buffer memory, uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE, uint64_t flags = 0);
    // For the iovecs of a call that all lie in this memory. They are null unless it is on a GPU and the
    // domain has FI_MR_HMEM. As in MPICH, the region stays open until the domain closes.
    void** descriptors_for(View memory);
    [[nodiscard]] Owned<fid_cntr> open_counter(fi_wait_obj wait = FI_WAIT_UNSPEC) const;

    Info info;
    Owned<fid_fabric> fabric;
    Owned<fid_domain> domain;
    std::atomic<uint64_t> next_key = 0;

private:
    struct Described {
        Region region;
        std::array<void*, 8> descriptors;
    };

    std::mutex guard_;
    std::map<uint64_t, Described> described_; // by DeviceBuffer::serial()
};

} // namespace ibx::test
