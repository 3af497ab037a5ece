#pragma once

#include <rdma/fi_endpoint.h>

#include <memory>
#include <string>
#include <vector>

#include "link/device.h"

namespace ibx::info {

// One way that messages can go: a link, and for verbs an adapter's port.
struct Route {
    std::string link;
    const Port* port = nullptr;

    std::string name() const; // "shm", "verbs mlx5_0:1"
};

// Whether libfabric has loaded the provider.
bool provider_is_loaded();

struct FabricCloser {
    void operator()(auto* object) const { fi_close(&object->fid); }
    void operator()(fi_info* info) const { fi_freeinfo(info); }
};

// Two endpoints of the provider that libfabric finds, connected over one route. All of it throws Failure.
class Loopback {
public:
    explicit Loopback(const Route& route);

    // Sends a message, checks that it arrived whole over the route's link, and names the protocol that
    // the provider's statistics show.
    std::string transfer(size_t size);
    // Whether a message wakes a process that sleeps on the completion queue, without the service thread.
    bool wakes_sleeper();
    uint64_t statistic(const std::string& name) const; // of both endpoints

private:
    template <typename T>
    using Owned = std::unique_ptr<T, FabricCloser>;

    Owned<fid_ep> open_endpoint();
    void progress(int& completions_due, TimePoint deadline);

    std::string link_;
    std::vector<uint8_t> sent_, received_; // outlive the endpoints, which a failed transfer leaves busy
    Owned<fi_info> info_;
    Owned<fid_fabric> fabric_;
    Owned<fid_domain> domain_;
    Owned<fid_av> av_;
    Owned<fid_cq> cq_;
    Owned<fid_ep> sender_, receiver_;
    fi_addr_t receiver_address_ = FI_ADDR_UNSPEC;
};

} // namespace ibx::info
