#include "sim/cm_id.h"

#include <infiniband/sa.h>

#include <algorithm>
#include <cstring>

#include "sim/queue_pair.h"

using namespace ibx::sim;
using State = CmId::State;

namespace {

constexpr uint16_t kFirstEphemeralPort = 32768;
constexpr uint16_t kEphemeralPorts = 28232;
constexpr Span kResolvePeriod = std::chrono::seconds(1);

struct CmEvent : rdma_cm_event {
    // A connect request counts against its listener.
    CmId& owner() const { return id_of(listen_id ? listen_id : id); }

    uint32_t owner_number = 0;
    std::vector<std::byte> private_data;
};

struct EventChannel : rdma_event_channel {
    EventQueue<CmEvent> events;
    size_t users = 0;
};

EventChannel& channel_of(rdma_event_channel* channel) { return *static_cast<EventChannel*>(channel); }

std::list<CmEvent> withdraw_events(const CmId& id) { return channel_of(id.channel).events.extract(&id); }

using PortTable = std::multimap<in_port_t, CmId*>;

PortTable& ports() { return immortal<PortTable>(); }

bool is_ip(const sockaddr& address) { return address.sa_family == AF_INET || address.sa_family == AF_INET6; }

size_t size_of(const sockaddr& address) {
    return address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

// Both families keep the port in the same place.
in_port_t port_of(const sockaddr& address) { return reinterpret_cast<const sockaddr_in&>(address).sin_port; }

std::string_view host_of(const sockaddr& address) {
    const auto* bytes = reinterpret_cast<const char*>(&address);
    if (address.sa_family == AF_INET) return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
    return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
}

bool is_wildcard(const sockaddr& address) {
    return host_of(address).find_first_not_of('\0') == std::string::npos;
}

bool is_loopback(const sockaddr& address) {
    if (address.sa_family == AF_INET) return host_of(address).front() == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

const sockaddr& address_on(const Adapter& adapter, sa_family_t family) {
    return family == AF_INET ? reinterpret_cast<const sockaddr&>(adapter.ipv4)
                             : reinterpret_cast<const sockaddr&>(adapter.ipv6);
}

bool covers(const CmId& id, const sockaddr& address) {
    const sockaddr& bound = id.route.addr.src_addr;
    if (!is_wildcard(bound)) return host_of(bound) == host_of(address);
    return bound.sa_family == address.sa_family || bound.sa_family == AF_INET6;
}

bool port_is_taken(const CmId& id, in_port_t port) {
    const auto [first, last] = ports().equal_range(port);
    return std::any_of(first, last, [&](const PortTable::value_type& entry) {
        const CmId& other = *entry.second;
        if (&other == &id || other.ps != id.ps || other.is_dead()) return false;
        return covers(id, other.route.addr.src_addr) || covers(other, id.route.addr.src_addr);
    });
}

in_port_t free_port(const CmId& id) {
    for (uint32_t tried = 0; tried < kEphemeralPorts; ++tried) {
        const in_port_t port = htons(kFirstEphemeralPort + (id.number + tried) % kEphemeralPorts);
        if (!port_is_taken(id, port)) return port;
    }
    return 0;
}

int bind_id(CmId& id, const sockaddr& address) {
    if (!is_ip(address)) return fail_with(EAFNOSUPPORT);
    Adapter* adapter = adapter_with(address);
    if (!adapter && !is_wildcard(address)) return fail_with(EADDRNOTAVAIL);
    std::memcpy(&id.route.addr.src_storage, &address, size_of(address));
    in_port_t& port = id.route.addr.src_sin.sin_port;
    if (port != 0 && port_is_taken(id, port)) return fail_with(EADDRINUSE);
    if (port == 0 && (port = free_port(id)) == 0) return fail_with(EADDRNOTAVAIL);
    // As in the kernel, a loopback address is tied to no adapter.
    if (adapter && !is_loopback(address)) id.attach(*adapter);
    ports().emplace(port, &id);
    id.holds_port = true;
    id.state = State::bound;
    return 0;
}

uint32_t choose_psn() {
    constexpr uint32_t kCloseToWrapping = 256;
    if (is_iwarp()) return 0;
    return kPsnMask - random_below(random_below(2) == 0 ? kCloseToWrapping : kPsnMask + 1);
}

// A cache may hold the answer, which hides a cut. Only a port that is down fails at once.
void resolve(CmId& id, int timeout_ms, bool (*attempt)(CmId&, bool cached), void (*give_up)(CmId&)) {
    id.later([=](CmId& self) {
        const bool port_down = self.verbs && !adapter_of(self.verbs).port_up;
        const bool cached = has_timeouts() && !port_down && random_below(2) == 0;
        self.keep_trying(
            kResolvePeriod, std::chrono::milliseconds(port_down ? 0 : timeout_ms),
            [=](CmId& same) { return attempt(same, cached); }, give_up);
    });
}

bool try_to_resolve_address(CmId& id, bool cached) {
    rdma_addr& route = id.route.addr;
    Adapter* target = adapter_with(route.dst_addr);
    if (!target) return false;
    Adapter* source = id.verbs ? &adapter_of(id.verbs) : target;
    if (cached ? source->shape.segment != target->shape.segment : !source->reaches(*target)) return false;
    if (is_wildcard(route.src_addr)) {
        const in_port_t port = port_of(route.src_addr);
        std::memcpy(&route.src_storage, &address_on(*source, route.dst_addr.sa_family),
                    size_of(route.dst_addr));
        route.src_sin.sin_port = port;
    }
    id.attach(*source);
    id.state = State::address_resolved;
    id.report(RDMA_CM_EVENT_ADDR_RESOLVED);
    return true;
}

void fail_to_resolve_address(CmId& id) {
    id.state = State::bound;
    id.report(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
}

// What the subnet administrator would answer now.
ibv_sa_path_rec path_record_for(const CmId& id) {
    constexpr uint8_t kExactly = 2;
    constexpr uint8_t kPacketLifetime = 18;
    const rdma_ib_addr& ends = id.route.addr.addr.ibaddr;
    return {.dgid = ends.dgid,
            .sgid = ends.sgid,
            .dlid = htobe16(id.peer_adapter->lid()),
            .slid = htobe16(adapter_of(id.verbs).lid()),
            .traffic_class = id.type_of_service,
            .reversible = 1,
            .numb_path = 1,
            .pkey = ends.pkey,
            .mtu_selector = kExactly,
            .mtu = IBV_MTU_4096,
            .rate_selector = kExactly,
            .rate = IBV_RATE_100_GBPS,
            .packet_life_time_selector = kExactly,
            .packet_life_time = kPacketLifetime};
}

void finish_route(CmId& id) {
    if (adapter_of(id.verbs).is_infiniband()) {
        id.route.path_rec = &id.path_record;
        id.route.num_paths = 1;
    }
    id.state = State::route_resolved;
    id.report(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

// A record may be out of date in its LIDs, and then leads nowhere.
int set_path(CmId& id, const ibv_path_data& given) {
    constexpr uint32_t kFlags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    if (id.is_dead()) return fail_with(ENODEV);
    if (given.flags != kFlags || id.state != State::address_resolved) return fail_with(EINVAL);
    const ibv_sa_path_rec right = path_record_for(id);
    const ibv_path_record& path = given.path;
    const bool fits = adapter_of(id.verbs).is_infiniband() &&
                      std::ranges::equal(path.dgid.raw, right.dgid.raw) &&
                      std::ranges::equal(path.sgid.raw, right.sgid.raw) && path.pkey == right.pkey &&
                      path.tclass == right.traffic_class && path.reversible_numpath >> 7 &&
                      path.mtu == (right.mtu_selector << 6 | right.mtu) &&
                      path.rate == (right.rate_selector << 6 | right.rate) &&
                      path.packetlifetime == (right.packet_life_time_selector << 6 | right.packet_life_time);
    if (!fits) violation("path-record", "an id was given a record that is not of its own InfiniBand path");
    id.path_record = right;
    id.path_record.dlid = path.dlid;
    id.path_record.slid = path.slid;
    finish_route(id);
    return 0;
}

bool try_to_resolve_route(CmId& id, bool cached) {
    if (!cached && !adapter_of(id.verbs).reachable()) return false;
    id.path_record = path_record_for(id);
    finish_route(id);
    return true;
}

void fail_to_resolve_route(CmId& id) {
    id.state = State::address_resolved;
    id.report(RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
}

void destroy_id(CmId* id) {
    abandon(*id);
    for (const CmEvent& event : withdraw_events(*id)) {
        if (event.listen_id) destroy_id(&id_of(event.id));
    }
    delete id;
}

} // namespace

namespace ibx::sim {

std::map<uint32_t, CmId*>& every_id() { return immortal<std::map<uint32_t, CmId*>>(); }

CmId* find_id(uint32_t number) {
    const auto found = every_id().find(number);
    return found == every_id().end() ? nullptr : found->second;
}

Adapter* adapter_with(const sockaddr& address) {
    for (Adapter* adapter : adapters()) {
        if (!adapter->has_ip()) continue;
        if (is_loopback(address) || host_of(address_on(*adapter, address.sa_family)) == host_of(address))
            return adapter;
        const auto& child = reinterpret_cast<const sockaddr&>(adapter->child_ipv4);
        if (child.sa_family == address.sa_family && host_of(child) == host_of(address)) return adapter;
    }
    return nullptr;
}

CmId* listener_at(rdma_port_space space, const sockaddr& address) {
    for (auto [entry, last] = ports().equal_range(port_of(address)); entry != last; ++entry) {
        CmId* id = entry->second;
        if (id->ps == space && id->state == State::listening && !id->is_dead() && covers(*id, address))
            return id;
    }
    return nullptr;
}

int call_error(std::string_view call, const CmId& id, State needed) {
    if (fault_strikes(call)) return ENOMEM;
    if (id.is_dead()) return ENODEV;
    return id.state == needed ? 0 : EINVAL;
}

CmId::CmId(rdma_event_channel* events, void* owner, rdma_port_space space)
    : rdma_cm_id{.channel = events,
                 .context = owner,
                 .ps = space,
                 .qp_type = space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC},
      first_psn(choose_psn()) {
    every_id()[number] = this;
    ++channel_of(channel).users;
    ++world().live.ids;
}

CmId::~CmId() {
    if (holds_port) {
        auto entry = ports().lower_bound(port_of(route.addr.src_addr));
        while (entry->second != this) ++entry;
        ports().erase(entry);
    }
    every_id().erase(number);
    --channel_of(channel).users;
    --world().live.ids;
}

void CmId::attach(Adapter& adapter) {
    verbs = &adapter.cm_context();
    port_num = kPort;
    rdma_ib_addr& fabric = route.addr.addr.ibaddr;
    fabric.sgid = gid_for(adapter, route.addr.src_addr).gid;
    fabric.pkey = htobe16(adapter.shape.pkeys[pkey_index()]);
    const Adapter* target = is_ip(route.addr.dst_addr) ? adapter_with(route.addr.dst_addr) : nullptr;
    if (target) fabric.dgid = gid_for(*target, route.addr.dst_addr).gid;
    peer_adapter = target;
}

uint16_t CmId::pkey_index() const { return pkey_index_for(adapter_of(verbs), route.addr.src_addr); }

ibv_ah_attr CmId::path() const {
    if (!peer_adapter) return {};
    return path_between(adapter_of(verbs), route.addr.src_addr, *peer_adapter, route.addr.dst_addr,
                        type_of_service);
}

QueuePair* CmId::queue_pair() const { return find_queue_pair(pair_number); }

void CmId::report(rdma_cm_event_type type, int status, const Offer& offer, CmId* listener) {
    CmEvent event{{this, listener, type, status, {offer.parameters}},
                  (listener ? listener : this)->number,
                  offer.private_data};
    // An event shows the depths as its reader has to pass them on.
    std::swap(event.param.conn.initiator_depth, event.param.conn.responder_resources);
    if (offer.service) event.param.ud = *offer.service;
    channel_of(channel).events.push(std::move(event), listener ? listener : this);
}

void CmId::later(std::function<void(CmId&)> task) {
    tasks_.push_back(std::move(task));
    wake();
}

void CmId::after(Span wait, std::function<void(CmId&)> task) const {
    run_at(world().clock + wait, [own = number, task = std::move(task)] {
        if (CmId* id = find_id(own)) id->later(task);
    });
}

void CmId::keep_trying(Span period, Span limit, const std::function<bool(CmId&)>& attempt,
                       const std::function<void(CmId&)>& give_up) {
    if (attempt(*this)) return;
    if (!has_timeouts() || limit <= Span{}) return give_up(*this);
    const Span wait = std::min(period, limit);
    after(wait, [=](CmId& self) { self.keep_trying(period, limit - wait, attempt, give_up); });
}

bool CmId::step() {
    if (tasks_.empty()) return false;
    const auto task = std::move(tasks_.front());
    tasks_.pop_front();
    if (!is_dead()) task(*this);
    return true;
}

} // namespace ibx::sim

rdma_event_channel* rdma_create_event_channel() {
    const Call call;
    if (fault_strikes(__func__)) return null_with(EMFILE);
    if (world().config.adapters == 0 || !world().config.rdma_cm) return null_with(ENODEV);
    auto* channel = new EventChannel{};
    channel->fd = channel->events.descriptor();
    ++world().live.event_channels;
    return channel;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
    const Call call;
    if (channel_of(channel).users > 0) return violation("destroy-order", "an event channel still has ids");
    --world().live.event_channels;
    delete &channel_of(channel);
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** result, void* owner, rdma_port_space space) {
    const Call call;
    if (fault_strikes(__func__)) return fail_with(ENOMEM);
    if (!world().config.rdma_cm) return fail_with(ENODEV);
    if (space != RDMA_PS_TCP && space != RDMA_PS_UDP) return fail_with(EINVAL);
    // An id without a channel can be bound. The blocking calls that it would also allow are not simulated.
    *result = new CmId(channel ? channel : &immortal<EventChannel>(), owner, space);
    return 0;
}

int rdma_destroy_id(rdma_cm_id* id) {
    const Call call;
    if (id_of(id).state > State::bound) wait_in_teardown();
    if (id_of(id).state == State::requested) write_to_socket(); // to reject it
    id_of(id).fetched.await(__func__);
    if (id->qp) violation("destroy-order", "an id was destroyed before its queue pair");
    destroy_id(&id_of(id));
    return 0;
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
    const Call call;
    if (fault_strikes(__func__)) return fail_with(ENOMEM);
    id_of(id).fetched.await(__func__);
    const auto move = [channel](rdma_cm_id* moved) {
        --channel_of(moved->channel).users;
        ++channel_of(moved->channel = channel).users;
    };
    for (CmEvent& event : withdraw_events(id_of(id))) {
        if (event.listen_id) move(event.id);
        channel_of(channel).events.push(std::move(event), &id_of(id));
    }
    move(id);
    return 0;
}

int rdma_set_option(rdma_cm_id* id, int level, int option, void* value, size_t size) {
    const Call call;
    if (fault_strikes(__func__)) return fail_with(ENOMEM);
    if (level == RDMA_OPTION_IB && option == RDMA_OPTION_IB_PATH)
        return size == sizeof(ibv_path_data) ? set_path(id_of(id), *static_cast<ibv_path_data*>(value))
                                             : fail_with(EINVAL);
    if (level != RDMA_OPTION_ID || (option != RDMA_OPTION_ID_TOS && option != RDMA_OPTION_ID_ACK_TIMEOUT))
        return fail_with(ENOSYS);
    if (size != sizeof(uint8_t)) return fail_with(EINVAL);
    if (option == RDMA_OPTION_ID_TOS) id_of(id).type_of_service = *static_cast<uint8_t*>(value);
    return 0;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
    const Call call;
    if (const int error = call_error(__func__, id_of(id), State::idle)) return fail_with(error);
    return bind_id(id_of(id), *address);
}

int rdma_listen(rdma_cm_id* handle, int backlog) {
    const Call call;
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, State::bound)) return fail_with(error);
    if (port_is_taken(id, port_of(id.route.addr.src_addr))) return fail_with(EADDRINUSE);
    if (id.ps == RDMA_PS_UDP && is_iwarp()) return fail_with(EOPNOTSUPP);
    id.backlog_left = backlog > 0 ? std::min(backlog, limits().backlog) : limits().backlog;
    id.state = State::listening;
    return 0;
}

int rdma_resolve_addr(rdma_cm_id* handle, sockaddr* source, sockaddr* destination, int timeout_ms) {
    const Call call;
    CmId& id = id_of(handle);
    if (const int error = call_error(__func__, id, id.holds_port ? State::bound : State::idle))
        return fail_with(error);
    const sockaddr_storage any{.ss_family = destination->sa_family};
    if (!id.holds_port && bind_id(id, source ? *source : reinterpret_cast<const sockaddr&>(any)) != 0)
        return -1;
    if (id.route.addr.src_addr.sa_family != destination->sa_family) return fail_with(EINVAL);
    std::memcpy(&id.route.addr.dst_storage, destination, size_of(*destination));
    id.state = State::resolving;
    resolve(id, timeout_ms, try_to_resolve_address, fail_to_resolve_address);
    return 0;
}

int rdma_resolve_route(rdma_cm_id* id, int timeout_ms) {
    const Call call;
    if (const int error = call_error(__func__, id_of(id), State::address_resolved)) return fail_with(error);
    id_of(id).state = State::resolving;
    world().counters.path_queries += adapter_of(id->verbs).is_infiniband();
    resolve(id_of(id), timeout_ms, try_to_resolve_route, fail_to_resolve_route);
    return 0;
}

__be16 rdma_get_src_port(rdma_cm_id* id) { return port_of(id->route.addr.src_addr); }

__be16 rdma_get_dst_port(rdma_cm_id* id) { return port_of(id->route.addr.dst_addr); }

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** result) {
    return channel_of(channel).events.fetch(__func__, [result](CmEvent& queued) {
        auto* event = new CmEvent(std::move(queued));
        event->param.conn.private_data = event->private_data.empty() ? nullptr : event->private_data.data();
        event->param.conn.private_data_len = event->private_data.size();
        CmId& owner = event->owner();
        owner.fetched.add();
        if (event->listen_id) ++owner.backlog_left;
        const bool is_reply = event->event == RDMA_CM_EVENT_CONNECT_RESPONSE && owner.qp;
        if (is_reply) event->event = finish_connecting(owner);
        if (is_reply && event->event != RDMA_CM_EVENT_ESTABLISHED) event->status = -EINVAL;
        *result = event;
    });
}

int rdma_ack_cm_event(rdma_cm_event* handle) {
    const Call call;
    auto* event = static_cast<CmEvent*>(handle);
    if (CmId* owner = find_id(event->owner_number)) owner->fetched.acknowledge(1);
    std::fill(event->private_data.begin(), event->private_data.end(), std::byte{0xdd});
    delete event;
    return 0;
}
