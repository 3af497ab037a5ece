#include "completion/reporter.h"

namespace ibx {

bool Reporter::make_room() const noexcept {
    return (!transmit_queue || transmit_queue->make_room()) && (!receive_queue || receive_queue->make_room());
}

void Reporter::request_ended(const Operation& request, int error, std::string_view reason) const noexcept {
    if (request.flags & kIsPart) return request.compound().end_part(request, error);
    if (!error) return sent(request.flags, request.context);
    const uint64_t flags = request.flags & kTransmitReportFlags;
    failed({.op_context = request.context, .flags = flags, .tag = flags & FI_TAGGED ? request.tag() : 0},
           error, reason);
}

void Reporter::failed(const CompletionQueue::Entry& entry, int error, std::string_view reason,
                      size_t dropped) const noexcept {
    const bool received = entry.flags & FI_RECV;
    if (CompletionQueue* queue = received ? receive_queue : transmit_queue)
        queue->push_error(entry, error, dropped, reason);
    // An FI_PEEK that finds nothing is not a failed receive, so it is not counted.
    Counter* counter = received ? counters.receive : counters.of_request(entry.flags);
    if (counter && error != FI_ENOMSG) counter->count(false);
}

void Reporter::unmatched(const Operation& receive, int error, std::string_view reason) const noexcept {
    if (receive.flags & kIsPart) return receive.compound().end_part(receive, error);
    const uint64_t flags = receive.flags & (FI_MSG | FI_TAGGED | FI_RECV | FI_MULTI_RECV);
    failed({.op_context = receive.context, .flags = flags, .tag = receive.tag()}, error, reason);
}

void count_write(const Regions& regions, std::span<const Target> targets) noexcept {
    for (auto target = targets.begin(); target != targets.end(); ++target) {
        const auto same_region = [&](const Target& other) { return other.key == target->key; };
        if (std::any_of(targets.begin(), target, same_region)) continue;
        if (const Region* region = regions.find(target->key)) {
            for (Counter* counter : region->write_counters) counter->count_region_write();
        }
    }
}

} // namespace ibx
