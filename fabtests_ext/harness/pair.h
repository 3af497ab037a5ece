// Two endpoints that can reach each other, of either type, and the steps of connecting FI_EP_MSG ones.
#pragma once

#include "harness/node.h"

namespace ibx::test {

// An event queue's entry, of either kind.
struct Event {
    uint32_t type = 0;
    int error = 0;
    fid* source = nullptr;
    Info info;
    Bytes data;
};

Event next_event(fid_eq* eq, Where where = {});
// Fails unless the next event is of this type.
Event expect_event(fid_eq* eq, uint32_t type, Where where = {});

// A passive endpoint that is listening.
struct Listener {
    explicit Listener(const Options& options = {.type = FI_EP_MSG});
    Listener(const Options& options, Info info);

    [[nodiscard]] Address name() const { return Address::of(&pep->fid); }
    // The endpoint for a request, not yet accepted.
    [[nodiscard]] std::unique_ptr<Node> endpoint_for(const Event& request) const;
    // Waits for a request, accepts it and waits until it is connected.
    std::unique_ptr<Node> accept();

    Options options;
    std::shared_ptr<Domain> domain;
    Owned<fid_eq> eq;
    Owned<fid_pep> pep;
};

// Connects to a server in another process, and waits until it has accepted.
void connect(Node& client, const Address& address);
// Connects a client in this process, and returns the server's endpoint.
std::unique_ptr<Node> connect(Node& client, Listener& listener, const Address& address);

class Pair {
    std::unique_ptr<Node> first_;
    std::unique_ptr<Node> second_;

public:
    explicit Pair(const Options& options = {}) : Pair(options, options) {}
    Pair(const Options& for_a, const Options& for_b);

    // One message each way, after which the connection is up.
    void warm_up();

    Node& a;
    Node& b;
    fi_addr_t to_a = FI_ADDR_UNSPEC;
    fi_addr_t to_b = FI_ADDR_UNSPEC;
};

// A statistic, summed over both ends.
uint64_t total(const Pair& pair, const char* statistic);

} // namespace ibx::test
