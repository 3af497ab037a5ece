#pragma once

#include "session/outbox.h"
#include "wire/descriptor.h"

// Moving data between a source and a sink once both know where it lies. Large messages and software RMA share
// it.
//
// The source sends an RTS. The sink READs the data, or sends a CTS, after which the source WRITEs it or
// streams it in data frames. The sink's FIN ends it. A side whose memory cannot be registered, or is not
// worth it, names none, and the data then goes by frames, so a failed registration costs only speed.
namespace ibx {

using IfUncached = RegistrationCache::IfUncached;

// Whether that much data is worth moving without frames.
inline bool is_zero_copy(const Peer& peer, size_t length) {
    return peer.session.connection->traits.has_descriptors && length >= peer.session.flow.zero_copy_limit;
}

// Whether the target answers a read with an RTS, which may then have been prepared, and not at once with the
// data.
bool answers_with_rts(Operation& source) noexcept;

// Memory that the cache cannot keep is not worth registering for a short transfer, unless the user has set
// the limit.
inline IfUncached if_uncached(const Peer& peer, size_t length) {
    const bool copies = length <= RegistrationCache::kCopyLimit && !peer.table.settings.direct_limit;
    return copies ? IfUncached::decline : IfUncached::pin;
}

// Gives the operation a ZeroCopy whose local side is its first `length` bytes. They are registered with
// `access`, where Access::none allows only local reads. With std::nullopt they are not registered, and the
// link uses a bounce buffer. False if the registration fails or is declined.
bool prepare_zero_copy(Operation& operation, size_t length, std::optional<Access> access,
                       IfUncached choice) noexcept;

// Likewise for a one-sided request of up to RegistrationCache::kCopyLimit bytes, which is copied through one
// of the cache's bounce buffers.
bool prepare_bounce_buffer(Operation& request) noexcept;

// That buffer, or null.
inline std::byte* bounce_buffer_of(const ZeroCopy& copy) {
    return copy.leases[0] ? copy.leases[0].bounce_buffer() : nullptr;
}

// Starts a READ or a WRITE between that memory and as much of `remote`.
void start_transfer(Operation& operation, Transfer::Direction direction,
                    std::span<const Fragment> remote) noexcept;

// The source's part of an RTS. It may be asked for again if the frame finds no room.
PackedRemoteBuffer prepare_rts(Operation& source) noexcept;

// The sink, which has been started, takes up an RTS.
void answer_rts(Operation& sink, const RemoteBuffer& source) noexcept;

// After a transfer with registered memory has succeeded: counts it, and lets a sink's owner see the data.
void land_transfer(Operation& operation) noexcept;

// These resume an operation that reply() has queued.
bool send_read_rts(Operation& source);
bool send_data(Operation& source);
bool send_fin(Operation& answer);

void on_read_rts(Peer& peer, FrameReader frame);
void on_cts(Peer& peer, FrameReader frame);
void on_data(Peer& peer, FrameReader frame);
void on_source_fin(Peer& peer, const wire::Header& header, FrameReader frame);
void on_fin(Peer& peer, const wire::Header& header, FrameReader frame);
void on_transferred(Transfer& transfer) noexcept;

} // namespace ibx
