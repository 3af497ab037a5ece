#include "session/rma/ordering.h"

namespace ibx {
namespace {

bool has_one_key(const Operation& request) {
    const auto has_first_key = [&](const Target& target) {
        return target.key == request.targets.front().key;
    };
    return std::ranges::all_of(request.targets, has_first_key);
}

// A late report of CQ data could pass an earlier one, so nothing follows such a write.
Pipeline pipeline_of(const Operation& request) {
    if (request.role == Role::send || request.role == Role::atomic) return Pipeline::frames;
    if (request.buffer.on_gpu()) return Pipeline::closed; // its way depends on a registration
    const bool writes = request.role == Role::write;
    const bool has_data = request.flags & FI_REMOTE_CQ_DATA;
    if ((has_adapter_keys(request) && !has_data) || tentative_terms(request)) {
        if (request.length > kMaxBouncedTransfer || has_data || !has_one_key(request))
            return Pipeline::closed;
        return writes ? Pipeline::one_sided_writes : Pipeline::one_sided_reads;
    }
    if (writes) return fits_a_frame(request) ? Pipeline::frames : Pipeline::closed;
    return request.length <= kInjectSize ? Pipeline::served_reads : Pipeline::closed;
}

bool may_follow(const Flow& flow, const Operation& request, Pipeline next) {
    using enum Pipeline;
    if (flow.pipeline == frames || flow.pipeline == served_reads)
        return next == flow.pipeline || next == served_reads;
    return flow.pipeline != closed && (next == flow.pipeline || next == one_sided_reads) &&
           request.targets.front().key == flow.pipeline_key;
}

} // namespace

bool has_adapter_keys(const Operation& request) {
    return request.peer->session.flow.one_sided && request.length > 0 &&
           std::ranges::all_of(request.targets, has_adapter_key);
}

// With a second key, one range could land and another be refused. FI_EP_MSG reports CQ data in order with
// messages, which a report that has to follow a resumed write would break. The target believes no report of
// more bytes than the region has, which ranges that overlap could add up to.
std::optional<wire::Key> tentative_terms(const Operation& request) {
    const Peer& peer = *request.peer;
    if (!learns_keys(peer) || request.length == 0 || !has_one_key(request)) return std::nullopt;
    if ((request.flags & FI_REMOTE_CQ_DATA) && peer.table.is_msg) return std::nullopt;
    const uint64_t key = request.targets.front().key;
    if (has_adapter_keys(request)) {
        if (request.targets.size() > 1 || !peer.session.connection->resumes_writes()) return std::nullopt;
        return wire::Key{.adapter_key = uint32_t(key), .serial = uint32_t(key >> 32)};
    }
    const RemoteKeys* keys = peer.session.flow.keys.get();
    const RemoteKeys::Learned* learned = keys ? keys->find(key) : nullptr;
    const uint16_t right = request.role == Role::write ? wire::Key::kMayWrite : wire::Key::kMayRead;
    if (!learned || learned->was_refused || !learned->has(right)) return std::nullopt;
    const auto is_covered = [&](const Target& target) {
        return target.length == 0 || learned->covers(target);
    };
    if (request.length > learned->terms.size || !std::ranges::all_of(request.targets, is_covered))
        return std::nullopt;
    return learned->terms;
}

bool order_holds(const Operation& request) {
    Flow& flow = request.peer->session.flow;
    const Pipeline next = pipeline_of(request);
    if (flow.rma_launched > 0 && !may_follow(flow, request, next)) return true;
    flow.pipeline = next;
    if (next >= Pipeline::one_sided_writes) flow.pipeline_key = request.targets.front().key;
    return false;
}

} // namespace ibx
