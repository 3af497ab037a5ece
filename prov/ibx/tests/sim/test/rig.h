// Two raw verbs endpoints on the simulated adapter, for testing the adapter itself.
#pragma once

#include <gtest/gtest.h>
#include <rdma/rdma_cma.h>

#include <optional>

#include "sim/control.h"

namespace ibx::sim {

constexpr int kSlots = 4;
constexpr unsigned kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
constexpr uint16_t kListenPort = 7000;

struct Event {
    rdma_cm_event_type type;
    int status;
    rdma_cm_id* id;
    rdma_conn_param parameters;
    std::string private_data;
    rdma_ud_param service;
};

bool readable(int fd);
sockaddr_storage address(const std::string& host, uint16_t port);
inline sockaddr* as_sockaddr(sockaddr_storage& storage) { return reinterpret_cast<sockaddr*>(&storage); }

struct Side {
    void open(ibv_context* adapter);
    void close();
    void create_queue_pair();
    ibv_mr* enroll(void* start, size_t size, unsigned access = kAllAccess);
    ibv_sge bytes(size_t offset, uint32_t size) const;
    int receive(ibv_sge entry);
    int post(ibv_send_wr request);
    std::vector<ibv_wc> poll() const;
    // The status of the only completion.
    std::optional<ibv_wc_status> outcome() const;
    Event next_event() const;
    std::vector<ibv_event_type> async_events() const;
    ibv_qp_attr query() const;

    rdma_event_channel* events = nullptr;
    rdma_cm_id* id = nullptr;
    ibv_pd* domain = nullptr;
    ibv_comp_channel* channel = nullptr;
    ibv_cq* queue = nullptr;
    ibv_srq* shared = nullptr;
    std::vector<ibv_mr*> regions;
    std::string memory = std::string(1 << 14, '.');
    rdma_conn_param parameters{.responder_resources = 2, .initiator_depth = 2, .rnr_retry_count = 7};
};

// Every test ends with no object alive, and no violation that it has not taken.
class Rig : public testing::Test {
protected:
    void start(Config config = {.personality = Personality::infiniband});
    void start_iwarp() { start({.personality = Personality::iwarp}); }
    void TearDown() override;

    void listen(int backlog = 0);
    void resolve(const std::string& host = ipv4_address(1));
    void accept(rdma_cm_id* requested);
    void connect();
    // Ends the test's objects, so that it can start again.
    void start_over();

    // Work requests from the client. The entry must outlive them.
    static ibv_send_wr send(ibv_sge& entry, unsigned flags = IBV_SEND_SIGNALED);
    ibv_send_wr rdma(ibv_wr_opcode opcode, ibv_sge& entry, size_t remote_offset = 0) const;
    // The names of the rules broken since the last call, separated by spaces.
    static std::string broken_rules();

    Side client;
    Side server;
    rdma_cm_id* listener = nullptr;
};

} // namespace ibx::sim
