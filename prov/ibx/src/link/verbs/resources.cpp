#include "link/verbs/resources.h"

#include <algorithm>

#include "link/verbs/credits.h"
#include "memory/memlock.h"
#include "support/failure.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kSharedWindow = 128;
constexpr unsigned kStrictWindow = 16;

// An SRQ holds fewer buffers than the peers have credits. That needs RNR retries, which iWARP lacks.
bool choose_strict(const Adapter& adapter, const Settings& settings) {
    const ibv_device_attr& limits = adapter.attributes();
    const bool can_share =
        !adapter.is_iwarp() && limits.max_srq > 0 && limits.max_srq_wr >= int(Srq::kFewestBuffers);
    if (settings.receive_buffers == ReceiveBuffers::shared && !can_share) {
        fail(FI_EINVAL,
             "FI_IBX_RECEIVE_BUFFERS=shared needs a shared receive queue on InfiniBand or RoCE, which ",
             adapter.port().device, " does not have; use auto or strict");
    }
    return settings.receive_buffers == ReceiveBuffers::strict || !can_share;
}

unsigned choose_window(const Adapter& adapter, const Settings& settings, bool strict) {
    if (!strict) return settings.credits.value_or(kSharedWindow);
    return std::min<size_t>(settings.credits.value_or(kStrictWindow),
                            adapter.attributes().max_qp_wr - Credits::kNoopReserve);
}

size_t first_receive_buffers(bool strict, unsigned window) {
    return strict ? window + Credits::kNoopReserve : Srq::kFewestBuffers;
}

// Checks the memlock limit against all that the link needs, since a failed registration would name only its
// own size.
const Adapter& checked_for_memlock(const Adapter& adapter, bool strict, unsigned window) {
    constexpr size_t kRounding = 16 << 10;
    const size_t needed = (SendPath::kFewestBuffers + first_receive_buffers(strict, window)) * kBufferSize +
                          kRounding + Cq::pinned_bytes(adapter, strict);
    if (const std::optional<size_t> limit = memlock_limit(); limit && *limit < needed) {
        fail(FI_ENOMEM, "the verbs link needs ", needed / 1024 + 1,
             " KiB of locked memory to start, and the memlock limit is ", *limit / 1024, " KiB; ",
             kMemlockRemedy);
    }
    return adapter;
}

constexpr Duration kShortestSweep = std::chrono::milliseconds(1);
constexpr Duration kLongestSweep = std::chrono::seconds(1);
constexpr Duration kLongestDrain = std::chrono::seconds(1);

// The longest ACK timeout whose retries all fit in `limit`. Hardware may wait twice as long as it is told,
// and the kernel's timers, which Soft-RoCE uses, an eighth longer.
uint8_t ack_timeout_within(Duration limit, bool soft_roce) {
    const Duration longest_wait = (soft_roce ? limit * 4 / 5 : limit / 2) / (Timeouts::kRetries + 1);
    uint8_t code = 31;
    while (code > 8 && Duration(int64_t{4096} << code) > longest_wait) --code;
    return code;
}

} // namespace

Timeouts::Timeouts(const Adapter& adapter, Duration peer_timeout) {
    const Duration tenth = peer_timeout / 10;
    if (adapter.is_iwarp()) {
        sweep = std::max(tenth, kShortestSweep);
        silent_sweeps = 7; // after one sweep to post the READ, and one that sees older completions
        least_silence = (silent_sweeps - 1) * sweep;
        return;
    }
    sweep = std::clamp(tenth / 2, kShortestSweep, kLongestSweep);
    silent_sweeps = std::max<int64_t>(tenth / sweep - 1, 1); // after the one that sees the last progress
    drain_sweeps = kLongestDrain / sweep + 1;
    ack_timeout = ack_timeout_within(peer_timeout - tenth, adapter.is_soft_roce());
    least_silence = (kRetries + 1) * Duration(int64_t{4096} << ack_timeout);
    if (!adapter.ignores_ack_timeout()) return;
    final_sweeps = std::max<int64_t>(7 * tenth / sweep, silent_sweeps + 2);
    least_silence = 6 * tenth;
}

Resources::Resources(std::shared_ptr<Adapter> shared_adapter, const Settings& link_settings)
    : settings(link_settings),
      adapter(std::move(shared_adapter)),
      timeouts(*adapter, settings.peer_timeout),
      strict(choose_strict(*adapter, settings)),
      window(choose_window(*adapter, settings, strict)),
      cq(checked_for_memlock(*adapter, strict, window), settings, strict),
      send_path(*adapter, cq.path(), cq.path().probe_limits(cq.get()), cq.send_budget()),
      scratch_registration(adapter->cache().pin(send_path.scratch_buffer.data, 1, Access::remote_read)),
      scratch{reinterpret_cast<uintptr_t>(send_path.scratch_buffer.data), scratch_registration.keys().remote},
      receive_buffers(adapter->cache(),
                      {"receive buffers", kBufferSize, first_receive_buffers(strict, window)}) {
    if (!scratch_registration) {
        fail(scratch_registration.error(), explain_pin_failure(scratch_registration.error(), 1));
    }
    if (!strict) srq.emplace(*adapter, cq, receive_buffers);
}

void Resources::note_freed_room() noexcept {
    work.before_poll = true;
    if (work.starved.empty()) return;
    work.after_poll = true;
    wake_event.signal();
}

void Resources::fetch_completions() noexcept {
    work.before_poll = true;
    if (cq.fetch_all()) return;
    drop_orphans();
    cq.fetch_all();
}

[[gnu::cold, gnu::noinline]] void Resources::drop_orphan(const ibv_wc& completion) noexcept {
    if (!strict && !is_send(completion)) give_back_shared(buffer_of(completion));
}

void Resources::drop_orphans() noexcept {
    if (!std::exchange(may_have_orphans, false)) return;
    cq.drop_from_backlog([&](const ibv_wc& completion) {
        const bool orphan = !qps.find(completion.qp_num);
        if (orphan) drop_orphan(completion);
        return orphan;
    });
}

} // namespace ibx::verbs
