#pragma once

#include "session/outbox.h"

// The steps of the protocols that differ for a buffer on a GPU. A failure of the GPU becomes the operation's
// status, and its text goes into the operation's report.
namespace ibx {

// Up to this many bytes, a source is copied to the host and goes on as if it lay there. A longer one always
// sends an RTS, so that it can move in one copy.
constexpr size_t kMaxShortOnGpu = 4096;
static_assert(kMaxShortOnGpu <= kMaxBouncedTransfer);

// For a short source. Throws, and then has changed nothing.
void copy_to_host(Operation& request);
// The same. False if that has failed, and the request has ended.
bool move_to_host(Operation& request) noexcept;

// Some of a source's bytes from Operation::moved on. None if that has failed.
Bytes load_from_gpu(Operation& source) noexcept;

void store_on_gpu(Operation& sink, Bytes payload) noexcept;

// Puts the next payload of a message of that length into a sink, unless the sink has failed.
[[gnu::always_inline]] inline void take_payload(Operation& sink, Bytes payload, size_t length) {
    if (sink.status != wire::Status::ok) return;
    if (sink.buffer.on_gpu()) [[unlikely]]
        return store_on_gpu(sink, payload);
    sink.peer->session.take(sink.buffer, sink.moved, payload, length);
}

// For a peer's write that needs no record. False if it has failed.
bool write_to_gpu(Peer& peer, const Buffer& memory, Bytes payload) noexcept;

// For a source's RTS, where the sink may copy from GPU to GPU.
std::optional<gpu::Export> share_from_gpu(const Operation& source) noexcept;

// Starts that copy. Null if the data must be staged, or if the sink has failed.
gpu::Copy* start_gpu_copy(Operation& sink, const gpu::Export& source) noexcept;

// After the data has moved with no frames. A sink's GPU can see it on return.
void end_gpu_transfer(Operation& operation) noexcept;

} // namespace ibx
