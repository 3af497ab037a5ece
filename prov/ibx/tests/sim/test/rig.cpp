#include "sim/test/rig.h"

#include <arpa/inet.h>
#include <poll.h>

namespace ibx::sim {

bool readable(int fd) {
    pollfd entry{fd, POLLIN, 0};
    return poll(&entry, 1, 0) == 1;
}

sockaddr_storage address(const std::string& host, uint16_t port) {
    sockaddr_storage storage{};
    auto& ipv4 = reinterpret_cast<sockaddr_in&>(storage);
    auto& ipv6 = reinterpret_cast<sockaddr_in6&>(storage);
    storage.ss_family = inet_pton(AF_INET, host.c_str(), &ipv4.sin_addr) == 1 ? AF_INET : AF_INET6;
    inet_pton(AF_INET6, host.c_str(), &ipv6.sin6_addr);
    ipv4.sin_port = htons(port);
    return storage;
}

void Side::open(ibv_context* adapter) {
    events = rdma_create_event_channel();
    domain = ibv_alloc_pd(adapter);
    channel = ibv_create_comp_channel(adapter);
    queue = ibv_create_cq(adapter, 2 * kSlots, this, channel, 0);
    enroll(memory.data(), memory.size());
}

void Side::close() {
    if (id && id->qp) rdma_destroy_qp(id);
    if (id) rdma_destroy_id(id);
    if (shared) ibv_destroy_srq(shared);
    for (ibv_mr* region : regions) ibv_dereg_mr(region);
    if (queue) ibv_destroy_cq(queue);
    ibv_destroy_comp_channel(channel);
    ibv_dealloc_pd(domain);
    rdma_destroy_event_channel(events);
}

void Side::create_queue_pair() {
    ibv_qp_init_attr attributes{nullptr, queue, queue, shared, {kSlots, 4 * kSlots, 2, 1, 16}, IBV_QPT_RC};
    ASSERT_EQ(rdma_create_qp(id, domain, &attributes), 0);
}

ibv_mr* Side::enroll(void* start, size_t size, unsigned access) {
    ibv_mr* region = ibv_reg_mr(domain, start, size, access);
    if (region) regions.push_back(region);
    return region;
}

ibv_sge Side::bytes(size_t offset, uint32_t size) const {
    return {reinterpret_cast<uintptr_t>(memory.data()) + offset, size, regions[0]->lkey};
}

int Side::receive(ibv_sge entry) {
    ibv_recv_wr request{.sg_list = &entry, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    return shared ? ibv_post_srq_recv(shared, &request, &refused) : ibv_post_recv(id->qp, &request, &refused);
}

int Side::post(ibv_send_wr request) {
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(id->qp, &request, &refused);
}

std::vector<ibv_wc> Side::poll() const {
    std::vector<ibv_wc> completions(queue->cqe);
    completions.resize(ibv_poll_cq(queue, queue->cqe, completions.data()));
    return completions;
}

std::optional<ibv_wc_status> Side::outcome() const {
    const auto completions = poll();
    return completions.size() == 1 ? std::optional(completions[0].status) : std::nullopt;
}

Event Side::next_event() const {
    settle();
    rdma_cm_event* event = nullptr;
    if (!readable(events->fd) || rdma_get_cm_event(events, &event) != 0) throw std::runtime_error("no event");
    const auto* data = static_cast<const char*>(event->param.conn.private_data);
    Event copy{event->event,
               event->status,
               event->id,
               event->param.conn,
               {data, data + event->param.conn.private_data_len},
               event->param.ud};
    rdma_ack_cm_event(event);
    return copy;
}

std::vector<ibv_event_type> Side::async_events() const {
    std::vector<ibv_event_type> types;
    for (ibv_async_event event; readable(domain->context->async_fd); ibv_ack_async_event(&event)) {
        ibv_get_async_event(domain->context, &event);
        types.push_back(event.event_type);
    }
    return types;
}

ibv_qp_attr Side::query() const {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr initial{};
    EXPECT_EQ(ibv_query_qp(id->qp, &attributes, IBV_QP_RQ_PSN | IBV_QP_SQ_PSN, &initial), 0);
    return attributes;
}

void Rig::start_over() {
    if (client.events) TearDown();
    client = server = {};
    listener = nullptr;
}

void Rig::start(Config config) {
    config.adapters = 2;
    config.collect_violations = true;
    reset(config);
    ibv_context** adapters = rdma_get_devices(nullptr);
    client.open(adapters[0]);
    server.open(adapters[1]);
    rdma_free_devices(adapters);
}

void Rig::TearDown() {
    if (listener) rdma_destroy_id(listener);
    client.close();
    server.close();
    EXPECT_EQ(broken_rules(), "");
    EXPECT_TRUE(live_objects() == LiveObjects{});
}

void Rig::listen(int backlog) {
    auto any = address("::", kListenPort);
    ASSERT_EQ(rdma_create_id(server.events, &listener, nullptr, RDMA_PS_TCP), 0);
    ASSERT_EQ(rdma_bind_addr(listener, as_sockaddr(any)), 0);
    ASSERT_EQ(rdma_listen(listener, backlog), 0);
}

void Rig::resolve(const std::string& host) {
    auto destination = address(host, kListenPort);
    auto source = address(destination.ss_family == AF_INET ? ipv4_address(0) : ipv6_address(0), 0);
    ASSERT_EQ(rdma_create_id(client.events, &client.id, nullptr, RDMA_PS_TCP), 0);
    ASSERT_EQ(rdma_resolve_addr(client.id, as_sockaddr(source), as_sockaddr(destination), 1), 0);
    ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(client.id, 1), 0);
    ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ROUTE_RESOLVED);
    client.create_queue_pair();
}

void Rig::accept(rdma_cm_id* requested) {
    server.id = requested;
    server.create_queue_pair();
    ASSERT_EQ(rdma_accept(server.id, &server.parameters), 0);
}

void Rig::connect() {
    listen();
    resolve();
    ASSERT_EQ(rdma_connect(client.id, &client.parameters), 0);
    accept(server.next_event().id);
    ASSERT_EQ(client.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
    ASSERT_EQ(server.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
}

ibv_send_wr Rig::send(ibv_sge& entry, unsigned flags) {
    return {.sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = flags};
}

ibv_send_wr Rig::rdma(ibv_wr_opcode opcode, ibv_sge& entry, size_t remote_offset) const {
    ibv_send_wr request = send(entry);
    request.opcode = opcode;
    request.wr.rdma = {server.bytes(remote_offset, 0).addr, server.regions[0]->rkey};
    return request;
}

std::string Rig::broken_rules() {
    std::string names;
    for (const std::string& text : take_violations())
        names += (names.empty() ? "" : " ") + text.substr(0, text.find(':'));
    return names;
}

} // namespace ibx::sim
