#include "sim/device.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <memory>
#include <utility>

#include "sim/addressing.h"
#include "sim/completion_queue.h"
#include "sim/queue_pair.h"

using namespace ibx::sim;

namespace {

constexpr uint8_t kPhysicalLinkUp = 5;
constexpr uint8_t kPhysicalDisabled = 3;
constexpr uint8_t kWidth4x = 2;
constexpr uint32_t kSoftRoceVendor = 0xffffff;
constexpr uint32_t kSoftIwarpVendor = 0x626d74;
constexpr uint32_t kManaVendor = 0x1414;
constexpr uint32_t kIrdmaVendor = 0x8086;

uint32_t vendor_id() {
    const Config& config = world().config;
    if (config.soft_roce) return kSoftRoceVendor;
    if (config.quirks.raises_sigpipe) return kSoftIwarpVendor;
    if (config.quirks.ignores_ack_timeout) return kIrdmaVendor;
    // In the kernels where MANA reports no message size, it reports no vendor either.
    return config.quirks.no_inline && !config.quirks.zero_message_size ? kManaVendor : 0;
}

// Of four lanes.
uint8_t speed_code(unsigned gigabits) {
    constexpr unsigned kGigabits[] = {10, 20, 40, 40, 56, 100, 200, 400};
    return 1U << (std::find(std::begin(kGigabits), std::end(kGigabits), gigabits) - kGigabits);
}

std::vector<Adapter*>& every_adapter_made() { return immortal<std::vector<Adapter*>>(); }

FetchedEvents* fetched_events_of(const ibv_async_event& event) {
    switch (event.event_type) {
        case IBV_EVENT_CQ_ERR:
            return &static_cast<CompletionQueue*>(event.element.cq)->fetched;
        case IBV_EVENT_SRQ_LIMIT_REACHED:
            return &static_cast<SharedReceiveQueue*>(event.element.srq)->fetched;
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_PORT_ERR:
        case IBV_EVENT_LID_CHANGE:
        case IBV_EVENT_DEVICE_FATAL:
            return nullptr;
        default:
            return &static_cast<QueuePair*>(event.element.qp)->fetched;
    }
}

} // namespace

namespace ibx::sim {

std::string ipv4_address(int adapter) { return "192.0.2." + std::to_string(adapter + 1); }
std::string ipv6_address(int adapter) { return "2001:db8::" + std::to_string(adapter + 1); }

Context::Context(Adapter& opened)
    : ibv_context{}, adapter(opened), place(opened.contexts.insert(opened.contexts.end(), this)) {
    device = &adapter;
    cmd_fd = async_fd = events.descriptor();
    num_comp_vectors = 1;
    ops.poll_cq = poll_completions;
    ops.req_notify_cq = arm;
    ops.post_send = post_send;
    ops.post_recv = post_receive;
    ops.post_srq_recv = post_shared_receive;
}

Context::~Context() { adapter.contexts.erase(place); }

void Context::raise(ibv_event_type type, void* element) {
    ibv_async_event event{.event_type = type};
    if (element) {
        event.element.qp = static_cast<ibv_qp*>(element);
    } else {
        event.element.port_num = kPort;
    }
    events.push(event, element);
}

void Context::forget_events_of(const void* element) { events.extract(element); }

Adapter::Adapter(int position) : ibv_device{}, index(position) {
    std::snprintf(name, sizeof name, "sim%d", index);
    std::snprintf(dev_name, sizeof dev_name, "uverbs_sim%d", index);
    std::snprintf(ibdev_path, sizeof ibdev_path, "/sys/class/infiniband/sim%d", index);
    ipv4.sin_family = ipv4_mask.sin_family = AF_INET;
    ipv6.sin6_family = ipv6_mask.sin6_family = AF_INET6;
    inet_pton(AF_INET, "255.255.255.0", &ipv4_mask.sin_addr);
    inet_pton(AF_INET6, "ffff:ffff:ffff:ffff::", &ipv6_mask.sin6_addr);
    cm_contexts.emplace_back(*this);
    reset();
}

void Adapter::reset() {
    const std::vector<PortShape>& shapes = world().config.ports;
    shape = index < std::ssize(shapes) ? shapes[index] : PortShape();
    if (shape.interface.empty()) shape.interface = name;
    inet_pton(AF_INET, (shape.ipv4.empty() ? ipv4_address(index) : shape.ipv4).c_str(), &ipv4.sin_addr);
    inet_pton(AF_INET6, (shape.ipv6.empty() ? ipv6_address(index) : shape.ipv6).c_str(), &ipv6.sin6_addr);
    child_interface = shape.interface + ".100";
    child_ipv4 = {};
    if (inet_pton(AF_INET, shape.child_ipv4.c_str(), &child_ipv4.sin_addr) == 1)
        child_ipv4.sin_family = AF_INET;
    node_type = is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA;
    transport_type = is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    cable_connected = port_up = true;
    removed = refuses_queue_pairs = false;
    assigned_lid = index + 1;
    gids = make_gid_table(*this);
    bytes_moved = 0;
    sending_until = receiving_until = {};
    while (cm_contexts.size() > 1) cm_contexts.pop_back();
    cm_context().dead = false;
    cm_context().events.extract(nullptr);
}

void Adapter::raise(ibv_event_type type) {
    for (Context* context : contexts) {
        if (!context->dead) context->raise(type);
    }
}

Span Adapter::book_transfer_to(Adapter& receiver, size_t size) {
    const auto book = [size](Span& busy_until, unsigned gigabits) {
        return busy_until = std::max(busy_until, world().clock) + Span((size * 8 + gigabits - 1) / gigabits);
    };
    return std::max(book(sending_until, shape.gigabits),
                    book(receiver.receiving_until, receiver.shape.gigabits));
}

Adapter& adapter_at(int index) {
    auto& made = every_adapter_made();
    while (std::ssize(made) < std::min(world().config.adapters, kMostAdapters)) {
        made.push_back(new Adapter(static_cast<int>(made.size())));
    }
    return *made.at(index);
}

std::vector<Adapter*> adapters() {
    std::vector<Adapter*> present;
    for (int index = 0; index < world().config.adapters; ++index) {
        if (!adapter_at(index).removed) present.push_back(&adapter_at(index));
    }
    return present;
}

void reset_adapters() {
    for (Adapter* adapter : every_adapter_made()) adapter->reset();
}

int creation_error(std::string_view call, ibv_context* context) {
    if (fault_strikes(call)) return ENOMEM;
    return context_of(context).dead ? EIO : 0;
}

} // namespace ibx::sim

ibv_context** rdma_get_devices(int* count) {
    const Call call;
    if (count) *count = 0;
    if (fault_strikes(__func__)) return null_with(ENOMEM);
    const auto present = adapters();
    if (present.empty() || !world().config.rdma_cm) return null_with(ENODEV);
    auto** list = new ibv_context*[present.size() + 1]();
    std::transform(present.begin(), present.end(), list,
                   [](Adapter* adapter) { return &adapter->cm_context(); });
    if (count) *count = static_cast<int>(present.size());
    ++world().live.lists;
    return list;
}

void rdma_free_devices(ibv_context** list) {
    const Call call;
    if (list) --world().live.lists;
    delete[] list;
}

ibv_device** ibv_get_device_list(int* count) {
    const Call call;
    if (fault_strikes(__func__)) return null_with(ENOMEM);
    const auto present = adapters();
    auto** list = new ibv_device*[present.size() + 1]();
    std::copy(present.begin(), present.end(), list);
    if (count) *count = static_cast<int>(present.size());
    ++world().live.lists;
    return list;
}

void ibv_free_device_list(ibv_device** list) {
    const Call call;
    --world().live.lists;
    delete[] list;
}

ibv_context* ibv_open_device(ibv_device* device) {
    const Call call;
    Adapter& adapter = *static_cast<Adapter*>(device);
    if (const int error = creation_error(__func__, &adapter.cm_context())) return null_with(error);
    if (adapter.shape.forbidden) return null_with(EACCES);
    auto context = std::make_unique<Context>(adapter);
    if (context->async_fd < 0) return null_with(EMFILE);
    ++world().live.contexts;
    return context.release();
}

int ibv_close_device(ibv_context* context) {
    const Call call;
    if (context_of(context).users > 0) {
        violation("destroy-order", "a context still has a protection domain or a completion channel");
        return fail_with(EBUSY);
    }
    --world().live.contexts;
    delete &context_of(context);
    return 0;
}

int getifaddrs(ifaddrs** list) noexcept {
    const Call call;
    if (fault_strikes(__func__)) return fail_with(ENOMEM);
    *list = nullptr;
    for (Adapter* adapter : adapters()) {
        if (!adapter->has_ip()) continue;
        const unsigned flags = IFF_UP | (adapter->port_up ? IFF_RUNNING : 0);
        const auto add = [&](std::string& interface, void* address, void* mask) {
            *list = new ifaddrs{nullptr, interface.data(), flags, static_cast<sockaddr*>(address),
                                static_cast<sockaddr*>(mask)};
            list = &(*list)->ifa_next;
            ++world().live.lists;
        };
        add(adapter->shape.interface, &adapter->ipv4, &adapter->ipv4_mask);
        add(adapter->shape.interface, &adapter->ipv6, &adapter->ipv6_mask);
        if (adapter->child_ipv4.sin_family)
            add(adapter->child_interface, &adapter->child_ipv4, &adapter->ipv4_mask);
    }
    return 0;
}

void freeifaddrs(ifaddrs* list) noexcept {
    const Call call;
    for (; list; --world().live.lists) delete std::exchange(list, list->ifa_next);
}

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return errno = error;
    *attributes = {
        .fw_ver = "simulated",
        .node_guid = htobe64(adapter_of(context).index + 1),
        .max_mr_size = ~0ULL,
        .page_size_cap = static_cast<uint64_t>(getpagesize()),
        .vendor_id = vendor_id(),
        .max_qp =
            limits().queue_pairs_per_context > 0 ? limits().queue_pairs_per_context : limits().queue_pairs,
        .max_qp_wr = limits().queue_entries,
        .device_cap_flags = is_iwarp() ? 0U : unsigned{IBV_DEVICE_RC_RNR_NAK_GEN},
        .max_sge = limits().sges,
        .max_sge_rd = limits().read_sges,
        .max_cq = limits().queue_pairs,
        .max_cqe = limits().completion_entries,
        .max_mr = 1 << 24,
        .max_pd = limits().queue_pairs,
        .max_qp_rd_atom = limits().read_depth,
        .max_res_rd_atom = limits().read_depth * limits().queue_pairs,
        .max_qp_init_rd_atom = limits().read_depth,
        .atomic_cap = IBV_ATOMIC_NONE,
        .max_ah = has_datagrams() ? std::numeric_limits<int>::max() : 0,
        .max_pkeys = uint16_t(adapter_of(context).shape.pkeys.size()),
        .phys_port_cnt = 1,
    };
    if (limits().shared_receive_queues) {
        attributes->max_srq = limits().queue_pairs;
        attributes->max_srq_wr = limits().queue_entries;
        attributes->max_srq_sge = limits().sges;
    }
    return 0;
}

// The parentheses keep the header's macro out. Its inline wrapper passes a whole, zeroed ibv_port_attr.
int(ibv_query_port)(ibv_context* context, uint8_t port, _compat_ibv_port_attr* result) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return errno = error;
    if (port != kPort) return errno = EINVAL;
    const bool up = adapter_of(context).port_up;
    const PortShape& shape = adapter_of(context).shape;
    auto& attributes = *reinterpret_cast<ibv_port_attr*>(result);
    attributes.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    attributes.phys_state = up ? kPhysicalLinkUp : kPhysicalDisabled;
    attributes.max_mtu = IBV_MTU_4096;
    attributes.active_mtu = ibv_mtu(IBV_MTU_256 + std::countr_zero(shape.mtu / 256));
    attributes.lid = adapter_of(context).lid();
    attributes.gid_tbl_len = gid_table_length(adapter_of(context));
    attributes.pkey_tbl_len = shape.pkeys.size();
    attributes.max_msg_sz = world().config.quirks.zero_message_size ? 0 : limits().message_bytes;
    attributes.active_width = kWidth4x;
    attributes.active_speed = speed_code(shape.gigabits);
    attributes.link_layer =
        is_iwarp() || shape.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* result) {
    return context_of(context).events.fetch(__func__, [result](ibv_async_event& event) {
        if (FetchedEvents* fetched = fetched_events_of(event)) fetched->add();
        *result = event;
    });
}

void ibv_ack_async_event(ibv_async_event* event) {
    const Call call;
    if (FetchedEvents* fetched = fetched_events_of(*event)) fetched->acknowledge(1);
}

int ibv_fork_init() { return 0; }

ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
