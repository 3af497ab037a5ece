#pragma once

#include "session/outbox.h"

// Rendezvous: moving data between a source and a sink that both know where it lies. Large messages and
// software RMA share it. The source offers; the sink reads, or grants and lets the source write or
// stream; the sink has the last word.
namespace ibx {

// Fills the local side of the operation's Direct with its first `length` bytes. With no `access`, the
// link will stage them. False if the memory cannot be registered.
bool expose(Operation& operation, size_t length, std::optional<Access> access) noexcept;

// Starts a transfer between exposed memory and `remote`, of which as much is used as was exposed.
void start_transfer(Operation& operation, Transfer::Direction direction,
                    std::span<const Fragment> remote) noexcept;

// Whether that much data is worth moving without frames.
bool goes_directly(const Peer& peer, size_t length);

// The source's offer. It may be asked for again if the frame finds no room.
EncodedExposure prepare_offer(Operation& source) noexcept;

// The sink, which has been started, takes up an offer.
void accept_offer(Operation& sink, const Exposure& offer) noexcept;

// For the outbox.
bool send_bulk_reply(Operation& operation) noexcept;

void on_read_offer(Peer& peer, FrameReader frame);
void on_grant(Peer& peer, FrameReader frame);
void on_data(Peer& peer, FrameReader frame);
void on_source_done(Peer& peer, const wire::Header& header, FrameReader frame);
void on_sink_done(Peer& peer, const wire::Header& header, FrameReader frame);
void on_transferred(Transfer& transfer) noexcept;

} // namespace ibx
