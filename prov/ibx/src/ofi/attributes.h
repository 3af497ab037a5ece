#pragma once

#include "memory/regions.h"
#include "worker/endpoint.h"

// The attributes that ibx supports, narrowed by the application's hints.
namespace ibx::ofi {

// A receive completes when its data is in place, which meets all of these.
constexpr uint64_t kAllLevels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
constexpr uint64_t kTransmitOpFlags = FI_COMPLETION | FI_INJECT | kAllLevels;
constexpr uint64_t kReceiveOpFlags = FI_COMPLETION | FI_MULTI_RECV | kAllLevels;
// What a shared receive context does not support.
constexpr uint64_t kUnsharedCaps = FI_TAGGED | FI_DIRECTED_RECV | FI_MULTI_RECV;

// Unless FI_IBX_TOS is set, takes the type of service from a DSCP in the fi_info, which may be null.
Settings with_traffic_class(Settings settings, const fi_info* info);

// All of an fi_info but its names and addresses. Throws FI_ENODATA, naming the hint that cannot be met.
InfoHandle negotiate(uint32_t version, const fi_info* hints, fi_ep_type type, const Settings& settings);

// For an fi_info that opens an object, which the application may have changed. Throws FI_EINVAL.
void require_granted(uint32_t version, const fi_info& info, const Settings& settings);
void require_granted(const fi_rx_attr& of_shared_context);
void require_granted(const fi_tx_attr& of_shared_context, const Settings& settings);

// A copy of an answer. The fi_dupinfo of 1.17, which ibx calls, leaves out the fields of later versions.
InfoHandle copy_answer(uint32_t version, const fi_info& info);

// Adds the directions that the primary capabilities imply when none is named.
uint64_t with_implied_directions(uint64_t caps);

// Whether some index has a transmit context and no receive context.
bool has_unpaired_transmit_contexts(const fi_ep_attr& endpoint);

KeyMode key_mode(const fi_info& info);
Ordering ordering(const fi_info& info);

} // namespace ibx::ofi
