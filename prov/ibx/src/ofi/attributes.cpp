#include "ofi/attributes.h"

#include "ofi/auth_keys.h"
#include "ofi/error_data.h"
#include "support/failure.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kMessageCaps = FI_MSG | FI_TAGGED;
constexpr uint64_t kMemoryCaps = FI_RMA | FI_ATOMIC;
constexpr uint64_t kMessageDirections = FI_SEND | FI_RECV;
constexpr uint64_t kMemoryDirections = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kDomainCaps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t kAddressedCaps = FI_DIRECTED_RECV | FI_SOURCE | FI_SOURCE_ERR;
constexpr uint64_t kTransmitCaps = kMessageCaps | kMemoryCaps | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
constexpr uint64_t kReceiveCaps = kMessageCaps | kMemoryCaps | kAddressedCaps | FI_RECV | FI_REMOTE_READ |
                                  FI_REMOTE_WRITE | FI_MULTI_RECV | FI_RMA_EVENT;

constexpr uint64_t kBasicOrders =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr uint64_t kOrdersAfterRma = FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW |
                                     FI_ORDER_SAR | FI_ORDER_SAW | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW |
                                     FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;
constexpr uint64_t kOrdersAfterSends = FI_ORDER_RAS | FI_ORDER_WAS;

// The modes of libfabric 1.4, whose names later headers deprecate.
constexpr int kBasicMode = 1;
constexpr int kScalableMode = 2;
constexpr int kModeBits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

constexpr uint64_t kStrictOrder = 0x1ff;            // FI_ORDER_STRICT, which later headers deprecate
constexpr uint32_t kProtocol = 1U << 31 | 0x696278; // provider-specific: "ibx"
constexpr size_t kManyObjects = 65536;

void demand(bool met, const char* hint) {
    if (!met) fail(FI_ENODATA, "cannot meet the hint ", hint);
}

uint64_t subset(uint64_t asked, uint64_t offered, const char* hint) {
    if (asked & ~offered) fail(FI_ENODATA, "cannot meet the hint ", hint, ": ", hex(asked & ~offered));
    return asked;
}

size_t limit(size_t asked, size_t offered, const char* hint) {
    if (asked > offered)
        fail(FI_ENODATA, "cannot meet the hint ", hint, " = ", asked, "; the limit is ", offered);
    return offered;
}

size_t queue_size(size_t asked, const char* hint) {
    limit(asked, kMaxQueueSize, hint);
    return asked ? asked : kDefaultQueueSize;
}

// An application's struct may be shorter than ours, so it is referred to and never copied.
template <typename Attributes>
const Attributes& or_blank(const Attributes* attributes) {
    static constexpr Attributes kBlank{};
    return attributes ? *attributes : kBlank;
}

// ibx needs no mode bit, but takes those that let the adapter serve RMA by itself.
int choose_mr_mode(uint32_t version, const fi_info* hints, const Settings& settings) {
    const int offered = hints && hints->domain_attr ? hints->domain_attr->mr_mode : 0;
    if (!(offered & kModeBits) && (offered & (kBasicMode | kScalableMode))) {
        return offered & kBasicMode ? kBasicMode : kScalableMode;
    }
    // MPICH's first query has version 0, and expects the mode bits.
    if (version != 0 && version < FI_VERSION(1, 5))
        return settings.application_keys ? kScalableMode : kBasicMode;
    return !hints && !settings.application_keys ? kModeBits : offered & kModeBits;
}

uint64_t choose_caps(const fi_info& hints, fi_ep_type type, bool provider_keys, const Settings& settings) {
    uint64_t offered = kTransmitCaps | kReceiveCaps | kDomainCaps;
    if (type == FI_EP_MSG) offered &= ~kAddressedCaps;
    if (or_blank(hints.ep_attr).rx_ctx_cnt == FI_SHARED_CONTEXT) offered &= ~kUnsharedCaps;
    if (!provider_keys && !settings.application_keys)
        offered &= ~(kMemoryCaps | kMemoryDirections | FI_RMA_EVENT);

    // Collectives are there for compatibility, so only those who ask get them.
    const bool may_join = type == FI_EP_RDM && (offered & FI_TAGGED);
    if (may_join) offered |= hints.caps & FI_COLLECTIVE;

    uint64_t caps = subset(hints.caps, offered, "caps");
    const uint64_t of_contexts =
        subset(or_blank(hints.tx_attr).caps | or_blank(hints.rx_attr).caps, offered, "caps");
    // Counting remote writes takes the target's CPU, so it would cost provider keys their point.
    if (caps == 0) caps = offered & ~(provider_keys ? FI_RMA_EVENT : 0) & ~FI_SOURCE_ERR;
    demand(!((caps | of_contexts) & FI_SOURCE_ERR) || ((caps | of_contexts) & FI_SOURCE),
           "FI_SOURCE_ERR without FI_SOURCE");
    if (!(caps & (kMessageCaps | kMemoryCaps | FI_COLLECTIVE)))
        caps |= offered & (kMessageCaps | kMemoryCaps);
    caps = with_implied_directions(caps) | of_contexts | kDomainCaps | FI_FENCE;
    return caps | (caps & FI_MSG ? offered & FI_MULTI_RECV : 0);
}

void fill_contexts(fi_info& info, const fi_tx_attr& tx, const fi_rx_attr& rx) {
    const uint64_t orders =
        kBasicOrders |
        subset(tx.msg_order | rx.msg_order, kBasicOrders | kOrdersAfterRma | kOrdersAfterSends, "msg_order");
    const uint64_t completion_orders = info.ep_attr->type == FI_EP_MSG ? kStrictOrder : 0;
    subset(tx.comp_order | rx.comp_order, completion_orders, "comp_order");
    // Only on request, since a large send that nobody receives would then hold back all later reports.
    info.tx_attr->comp_order = tx.comp_order ? completion_orders : 0;
    info.rx_attr->comp_order = completion_orders;
    subset(tx.op_flags | rx.op_flags, kTransmitOpFlags | kReceiveOpFlags, "op_flags");

    info.tx_attr->caps = info.caps & (kTransmitCaps | FI_COLLECTIVE);
    info.tx_attr->op_flags = tx.op_flags;
    info.tx_attr->msg_order = orders;
    info.tx_attr->inject_size = limit(tx.inject_size, kInjectSize, "inject_size");
    info.tx_attr->size = queue_size(tx.size, "tx_attr->size");
    info.tx_attr->iov_limit = limit(tx.iov_limit, kMaxIov, "iov_limit");
    info.tx_attr->rma_iov_limit = limit(tx.rma_iov_limit, kMaxIov, "rma_iov_limit");

    info.rx_attr->caps = info.caps & (kReceiveCaps | FI_COLLECTIVE);
    info.rx_attr->op_flags = rx.op_flags;
    info.rx_attr->msg_order = orders;
    info.rx_attr->size = rx.size ? rx.size : kMaxQueueSize; // receives are never refused
    info.rx_attr->iov_limit = limit(rx.iov_limit, kMaxIov, "iov_limit");
}

void fill_endpoint(fi_ep_attr& endpoint, const fi_ep_attr& hints, fi_ep_type type) {
    demand(hints.type == FI_EP_UNSPEC || hints.type == type, "ep_attr->type");
    demand(hints.protocol == FI_PROTO_UNSPEC || hints.protocol == kProtocol, "protocol");
    limit(hints.auth_key_size, kMaxAuthKeySize, "ep_attr->auth_key_size");
    copy_auth_key(endpoint.auth_key, endpoint.auth_key_size, hints.auth_key, hints.auth_key_size);
    endpoint.type = type;
    endpoint.protocol = kProtocol;
    endpoint.protocol_version = limit(hints.protocol_version, wire::kVersion, "protocol_version");
    endpoint.max_msg_size = limit(hints.max_msg_size, kMaxMessageSize, "max_msg_size");
    endpoint.max_order_raw_size = limit(hints.max_order_raw_size, kMaxMessageSize, "max_order_raw_size");
    endpoint.max_order_war_size = limit(hints.max_order_war_size, kMaxMessageSize, "max_order_war_size");
    endpoint.max_order_waw_size = limit(hints.max_order_waw_size, kMaxMessageSize, "max_order_waw_size");
    endpoint.mem_tag_format =
        hints.mem_tag_format ? hints.mem_tag_format : 0xaaaa'aaaa'aaaa'aaaa; // any 64 bits
    endpoint.tx_ctx_cnt = limit(hints.tx_ctx_cnt, 1, "ep_attr->tx_ctx_cnt");
    endpoint.rx_ctx_cnt = hints.rx_ctx_cnt == FI_SHARED_CONTEXT
                              ? FI_SHARED_CONTEXT
                              : limit(hints.rx_ctx_cnt, 1, "ep_attr->rx_ctx_cnt");
}

void fill_domain(fi_domain_attr& domain, const fi_domain_attr& hints) {
    demand(hints.threading <= FI_THREAD_ENDPOINT, "threading");
    demand(hints.data_progress <= FI_PROGRESS_MANUAL, "data_progress");
    subset(hints.caps, kDomainCaps, "domain_attr->caps");
    domain.threading = hints.threading ? hints.threading : FI_THREAD_SAFE;
    domain.control_progress = hints.control_progress ? hints.control_progress : FI_PROGRESS_AUTO;
    domain.data_progress = hints.data_progress ? hints.data_progress : FI_PROGRESS_MANUAL;
    domain.resource_mgmt = FI_RM_ENABLED;
    domain.av_type = hints.av_type;
    domain.caps = kDomainCaps;
    domain.mr_key_size = limit(hints.mr_key_size, sizeof(uint64_t), "mr_key_size");
    domain.cq_data_size = limit(hints.cq_data_size, sizeof(uint64_t), "cq_data_size");
    domain.cq_cnt = domain.cntr_cnt = domain.ep_cnt = domain.tx_ctx_cnt = domain.rx_ctx_cnt = kManyObjects;
    domain.max_ep_tx_ctx = limit(hints.max_ep_tx_ctx, 1, "max_ep_tx_ctx");
    domain.max_ep_rx_ctx = limit(hints.max_ep_rx_ctx, 1, "max_ep_rx_ctx");
    domain.max_ep_stx_ctx = limit(hints.max_ep_stx_ctx, 0, "max_ep_stx_ctx");
    domain.max_ep_srx_ctx = limit(hints.max_ep_srx_ctx, kManyObjects, "max_ep_srx_ctx");
    domain.mr_iov_limit = limit(hints.mr_iov_limit, 1, "mr_iov_limit");
    domain.mr_cnt = limit(hints.mr_cnt, Regions::kMostRegions, "mr_cnt");
    domain.max_err_data = kMaxErrorData;
    limit(hints.auth_key_size, kMaxAuthKeySize, "auth_key_size");
    copy_auth_key(domain.auth_key, domain.auth_key_size, hints.auth_key, hints.auth_key_size);
}

} // namespace

uint64_t with_implied_directions(uint64_t caps) {
    if ((caps & kMessageCaps) && !(caps & kMessageDirections)) caps |= kMessageDirections;
    if ((caps & kMemoryCaps) && !(caps & kMemoryDirections)) caps |= kMemoryDirections;
    return caps;
}

InfoHandle negotiate(uint32_t version, const fi_info* hints, fi_ep_type type, const Settings& settings) {
    const fi_info& asked = or_blank(hints);
    InfoHandle info(checked(fi_allocinfo(), "allocating an fi_info"));
    fill_endpoint(*info->ep_attr, or_blank(asked.ep_attr), type);
    fill_domain(*info->domain_attr, or_blank(asked.domain_attr));
    if (!hints) info->domain_attr->data_progress = FI_PROGRESS_AUTO;
    info->domain_attr->mr_mode = choose_mr_mode(version, hints, settings);
    info->caps = choose_caps(asked, type, key_mode(*info).provider_keys, settings);
    fill_contexts(*info, or_blank(asked.tx_attr), or_blank(asked.rx_attr));
    return info;
}

KeyMode key_mode(const fi_info& info) {
    const int mode = info.domain_attr->mr_mode & kBasicMode ? kModeBits : info.domain_attr->mr_mode;
    KeyMode keys{.provider_keys = (mode & FI_MR_PROV_KEY) != 0,
                 .virtual_addresses = (mode & FI_MR_VIRT_ADDR) != 0,
                 .pinned = (mode & (FI_MR_ALLOCATED | FI_MR_PROV_KEY)) != 0};
    keys.one_sided = keys.provider_keys && keys.virtual_addresses && !(info.caps & FI_RMA_EVENT);
    return keys;
}

Ordering ordering(const fi_info& info) {
    const uint64_t orders = or_blank(info.tx_attr).msg_order;
    return orders & kOrdersAfterSends ? Ordering::after_sends
           : orders & kOrdersAfterRma ? Ordering::after_rma
                                      : Ordering::basic;
}

} // namespace ibx::ofi
