// Copies, and when each kind reads its source and writes its destination.
#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "cuda/allocation.h"
#include "cuda/rdma.h"
#include "cuda/stream.h"

namespace ibx::cuda {

using namespace model;

namespace {

// The source or the destination of a copy.
struct Operand {
    bool is_pageable() const { return allocations.empty(); }
    bool is_gone() const {
        return std::ranges::any_of(allocations, [](const auto& allocation) { return allocation.expired(); });
    }

    std::vector<std::span<std::byte>> pieces;
    std::vector<std::weak_ptr<Allocation>> allocations;
    bool on_host = true;
    bool sync_memops = false;
};

std::optional<Operand> operand_at(Pointer start, size_t size) {
    if (start == 0) return std::nullopt;
    if (!is_device_address(start) && !allocation_at(start))
        return Operand{{{reinterpret_cast<std::byte*>(start), size}}};
    Operand operand;
    for (const auto& allocation : allocations_covering(start, size)) {
        if (!allocation->accessible) return std::nullopt;
        const Pointer first = std::max(start, allocation->start);
        operand.pieces.emplace_back(allocation->bytes_at(first),
                                    std::min(start + size, allocation->end()) - first);
        operand.allocations.push_back(allocation);
        operand.on_host = allocation->kind == Kind::pinned_host;
        operand.sync_memops = allocation->sync_memops;
    }
    if (operand.pieces.empty()) return std::nullopt;
    return operand;
}

void move_bytes(const Operand& to, const Operand& from) {
    auto next = from.pieces.begin();
    std::span<const std::byte> source;
    for (std::span<std::byte> room : to.pieces) {
        while (!room.empty()) {
            if (source.empty()) source = *next++;
            const size_t size = std::min(room.size(), source.size());
            std::memmove(room.data(), source.data(), size);
            if (!to.on_host) supersede_unseen_writes(room.first(size));
            room = room.subspan(size);
            source = source.subspan(size);
        }
    }
}

void queue_copy(Queue& queue, const Operand& to, Operand from) {
    std::shared_ptr<std::vector<std::byte>> staged;
    if (from.is_pageable() && !to.on_host) {
        staged = std::make_shared<std::vector<std::byte>>(from.pieces[0].begin(), from.pieces[0].end());
        from.pieces = {*staged};
    }
    queue.add_copy([&queue, to, from, staged] {
        if (to.is_gone() || from.is_gone()) {
            queue.context.fault = error::kIllegalAddress;
        } else {
            move_bytes(to, from);
        }
    });
}

// Gives what the call returns, if this copy is the one to fail.
std::optional<Result> plant_failure(Queue& queue) {
    Scenario& now = scenario();
    if (now.copies_until_failure == 0 || --now.copies_until_failure > 0) return std::nullopt;
    if (now.copy_failure == Failure::at_call) return error::kLaunchFailed;
    Result& report = now.copy_failure == Failure::for_good ? queue.context.fault : queue.unreported;
    queue.add_copy([&report] { report = error::kLaunchFailed; });
    return kSuccess;
}

// Even these calls return early when a device is the destination, unless the source is pinned or
// SYNC_MEMOPS is set.
Result copy_on_default_stream(const char* call, Pointer destination, Pointer source, size_t size) {
    return serve_on_stream(call, nullptr, [&](Queue& queue) {
        if (size == 0) return kSuccess;
        const auto to = operand_at(destination, size);
        const auto from = operand_at(source, size);
        if (!to || !from) return error::kInvalidValue;
        if (from->is_pageable()) queue.finish(queue.end());
        queue_copy(queue, *to, *from);
        const bool from_pinned = from->on_host && !from->is_pageable();
        const bool sync_memops =
            to->sync_memops || from->sync_memops || (current_context()->flags & kContextSyncMemops);
        return to->on_host || from_pinned || sync_memops ? queue.synchronize() : kSuccess;
    });
}

} // namespace

Result cuMemcpyAsync(Pointer destination, Pointer source, size_t size, Stream stream) {
    return serve_on_stream(__func__, stream, [&](Queue& queue) {
        note_gpu_work("cuMemcpyAsync");
        if (size == 0) return kSuccess;
        const auto to = operand_at(destination, size);
        const auto from = operand_at(source, size);
        if (!to || !from) return error::kInvalidValue;
        ++counters().copies;
        counters().copied_bytes += size;
        counters().device_to_device_copies += !to->on_host && !from->on_host;
        counters().pageable_copies += to->is_pageable() || from->is_pageable();
        if (const auto planted = plant_failure(queue)) return *planted;
        queue_copy(queue, *to, *from);
        if (to->is_pageable() || (to->on_host && from->on_host)) queue.finish(queue.end());
        return queue.health();
    });
}

Result cuMemcpy(Pointer to, Pointer from, size_t size) {
    return copy_on_default_stream(__func__, to, from, size);
}

Result cuMemcpyHtoD_v2(Pointer to, const void* from, size_t size) {
    return copy_on_default_stream(__func__, to, reinterpret_cast<Pointer>(from), size);
}

Result cuMemcpyDtoH_v2(void* to, Pointer from, size_t size) {
    return copy_on_default_stream(__func__, reinterpret_cast<Pointer>(to), from, size);
}

} // namespace ibx::cuda
