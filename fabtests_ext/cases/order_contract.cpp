#include "cases/order_contract.h"

#include <numeric>

namespace ibx::test::order {

bool Transfer::writes() const {
    if (is_atomic()) return operation != FI_ATOMIC_READ;
    return kind != Kind::read && !unexpected;
}

bool Transfer::conflicts_with(const Transfer& other) const {
    if (unexpected || other.unexpected || (!writes() && !other.writes())) return false;
    return offset < other.offset + other.size && other.offset < offset + size;
}

std::string Transfer::text() const {
    constexpr const char* kKinds[] = {"send", "write", "read", "update", "fetch", "compare", "store"};
    constexpr const char* kCalls[] = {"", ", plain call", ", inject call"};
    std::string text = std::string(kKinds[size_t(kind)]) + " of " + std::to_string(size) + " bytes";
    text += unexpected ? ", unexpected" : " at " + std::to_string(offset);
    if (kind == Kind::send) text += stream == 0 ? ", untagged" : ", tagged";
    if (is_atomic()) text.append(", ").append(fi_tostr(&operation, FI_TYPE_ATOMIC_OP));
    if (forwards) text += ", from the buffer of " + std::to_string(*forwards);
    if (flags != 0) text.append(", ").append(fi_tostr(&flags, FI_TYPE_OP_FLAGS));
    return text + kCalls[size_t(call)];
}

size_t last_fence(const Transfers& transfers, size_t index) {
    while (index > 0 && !transfers[index].has(FI_FENCE)) --index;
    return index;
}

Contract::Contract(const fi_info& granted)
    : orders_(granted.tx_attr->msg_order & granted.rx_attr->msg_order), limits_(*granted.ep_attr) {}

bool Contract::makes(const Transfer& transfer, Access access) {
    if (!transfer.is_rma() && !transfer.is_atomic()) return transfer.kind == Kind::send && access == kSend;
    return (access == kRead && transfer.reads()) || (access == kWrite && transfer.writes());
}

bool Contract::grants(const Transfer& earlier, Access first, const Transfer& later, Access second) const {
    // By the second access, and then the first.
    constexpr uint64_t kAny[3][3] = {{FI_ORDER_RAR, FI_ORDER_RAW, FI_ORDER_RAS},
                                     {FI_ORDER_WAR, FI_ORDER_WAW, FI_ORDER_WAS},
                                     {FI_ORDER_SAR, FI_ORDER_SAW, FI_ORDER_SAS}};
    constexpr uint64_t kRma[3][3] = {{FI_ORDER_RMA_RAR, FI_ORDER_RMA_RAW},
                                     {FI_ORDER_RMA_WAR, FI_ORDER_RMA_WAW}};
    constexpr uint64_t kAtomic[3][3] = {{FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_RAW},
                                        {FI_ORDER_ATOMIC_WAR, FI_ORDER_ATOMIC_WAW}};
    uint64_t enough = kAny[second][first];
    if (earlier.is_rma() && later.is_rma()) enough |= kRma[second][first];
    if (earlier.is_atomic() && later.is_atomic()) enough |= kAtomic[second][first];
    return (orders_ & enough) != 0;
}

bool Contract::orders_headers(const Transfer& earlier, const Transfer& later) const {
    for (const Access first : {kRead, kWrite, kSend})
        for (const Access second : {kRead, kWrite, kSend})
            if (makes(earlier, first) && makes(later, second) && grants(earlier, first, later, second))
                return true;
    return false;
}

// fi_endpoint(3), "Max RMA Ordered Size". No order applies to the data of a send.
bool Contract::orders_data(const Transfer& earlier, const Transfer& later) const {
    if (!(earlier.is_rma() || earlier.is_atomic()) || !(later.is_rma() || later.is_atomic())) return false;
    const auto holds = [&](Access first, Access second, size_t limit) {
        if (!makes(earlier, first) || !makes(later, second)) return true;
        return grants(earlier, first, later, second) && std::max(earlier.size, later.size) < limit;
    };
    return holds(kWrite, kRead, limits_.max_order_raw_size) &&
           holds(kRead, kWrite, limits_.max_order_war_size) &&
           holds(kWrite, kWrite, limits_.max_order_waw_size);
}

// fi_cq(3), "Completion event semantics" and "Target completion semantics".
std::vector<size_t> Contract::implied(const Transfers& transfers, size_t index, Sign sign) const {
    const Transfer& seen = transfers[index];
    const bool delivered = seen.reads() || seen.has(FI_DELIVERY_COMPLETE) || seen.has(FI_MATCH_COMPLETE);
    if (sign == Sign::completion && !delivered) return {};

    const size_t fence = last_fence(transfers, index);
    std::vector<size_t> complete(fence);
    std::iota(complete.begin(), complete.end(), 0);
    if (sign == Sign::bytes_in_region) return complete;

    for (size_t i = fence; i < index; ++i) {
        // An order after sends speaks of their headers alone, and only FI_PEEK shows a header.
        const Transfer& earlier = transfers[i];
        const bool follows = earlier.kind == Kind::send ? earlier.unexpected : sign == Sign::target_entry;
        if (follows && orders_headers(earlier, seen)) complete.push_back(i);
    }
    complete.push_back(index);
    return complete;
}

} // namespace ibx::test::order
