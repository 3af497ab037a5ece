#pragma once

#include "session/outbox.h"

// Reads and writes. With a provider key or a learned key on an adapter they are one-sided. Otherwise the
// target checks the key in software, and the data goes in a frame or by rendezvous.
namespace ibx {

struct RemoteAccess {
    uint64_t flags; // has FI_READ or FI_WRITE
    uint64_t data;
    void* context;
    std::span<const Target> targets;
};

// A small one-sided transfer in one piece, which skips the outbox. It gives false, having done nothing, for
// any other request. It is written out by hand because the instruction count of a small write demands it.
bool start_small_rma(Peer& peer, const void* memory, const Target& target, uint64_t flags, void* context);

// Any read or write, through the outbox. The caller has been admitted, and `memory` is as long as the
// targets.
void post_rma(Peer& peer, const Buffer& memory, const RemoteAccess& access);

void on_tentative_transfer(Transfer& transfer) noexcept;
void on_write(Peer& peer, const wire::Header& header, FrameReader frame);
void on_write_rts(Peer& peer, const wire::Header& header, FrameReader frame);
void on_read(Peer& peer, const wire::Header& header, FrameReader frame);

// Fails the peers' operations that use a region. It gives false while a link is still copying for one
// of them; with `by_force`, their connections are closed instead.
bool revoke(Operations& operations, const Region& region, bool by_force) noexcept;

// Atomics share these: a started request with its targets, and the check of a peer's, which gives the memory
// that it names.
NewOperation new_remote_access(Peer& peer, Role role, const RemoteAccess& access, size_t length);
wire::Status resolve_for(const Peer& peer, std::span<const Target> targets, uint64_t rights, Buffer& memory);

} // namespace ibx
