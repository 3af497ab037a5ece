#pragma once

#include "session/outbox.h"

// Reads and writes. With a provider key on an adapter they are one-sided. Otherwise the target checks
// the key in software, and the data goes in a frame or by rendezvous.
namespace ibx {

struct RemoteAccess {
    uint64_t flags; // has FI_READ or FI_WRITE
    uint64_t data;
    void* context;
    std::span<const wire::Target> targets;
};

// A started request that admit() allowed, with its targets.
NewOperation take_remote_access(Peer& peer, Role role, const RemoteAccess& access, size_t length);

// Checks a peer's request, and gives the memory that it names.
wire::Status resolve_for(const Peer& peer, std::span<const wire::Target> targets, uint64_t rights,
                         Buffer& memory);

// The small-transfer path: one piece that the adapter moves by itself. It returns false, having done
// nothing, for any request that needs more care.
bool start_rma_express(Peer& peer, const void* memory, const wire::Target& target, uint64_t flags,
                       void* context);

// `memory` is as long as the targets together. False means -FI_EAGAIN.
bool post_rma(Peer& peer, const Buffer& memory, const RemoteAccess& access);

// For the outbox.
bool send_rma(Operation& request) noexcept;

void on_write(Peer& peer, const wire::Header& header, FrameReader frame);
void on_write_offer(Peer& peer, const wire::Header& header, FrameReader frame);
void on_read(Peer& peer, const wire::Header& header, FrameReader frame);

// Fails the peers' operations that use a region. It returns false while a link is still copying for one
// of them; with `by_force`, their connections are closed instead.
bool revoke(Engine& engine, const Region& region, bool by_force) noexcept;

} // namespace ibx
