#pragma once

#include <cstddef>

#include "link/link.h"
#include "memory/buffer.h"

// The sizes that the protocol supports and that fi_getinfo reports.
namespace ibx {

static_assert(kMaxIov == kMaxFragments, "each part of a buffer is one fragment of a transfer");
constexpr size_t kInjectSize = 1024;
constexpr size_t kMaxAtomicBytes = 2048;
constexpr size_t kMaxEagerSize = size_t{1} << 30;
constexpr size_t kMaxMessageSize = size_t{1} << 46;
constexpr size_t kMaxConnectionData = kMaxGreeting - 2;

// How many of an endpoint's operations may wait for one peer before a call gets -FI_EAGAIN.
constexpr size_t kDefaultQueueSize = 1024;
constexpr size_t kMaxQueueSize = 65536;

} // namespace ibx
