#include "link/verbs/resources.h"

#include <algorithm>

#include "link/verbs/credits.h"
#include "memory/memlock.h"

#include "support/failure.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kSharedWindow = 128;
constexpr unsigned kStrictWindow = 16;

// A shared queue holds fewer buffers than the peers have credits, which needs the retries that iWARP lacks.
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

// Says all that is needed at once, where a failed registration would name only its own part.
const Adapter& checked_for_memlock(const Adapter& adapter, size_t receive_buffers) {
    constexpr size_t kRounding = 16 << 10;
    const size_t needed = (SendPath::kFewestBuffers + receive_buffers) * kBufferSize + kRounding;
    if (const std::optional<size_t> limit = memlock_limit(); limit && *limit < needed) {
        fail(FI_ENOMEM, "the verbs link needs ", needed / 1024 + 1,
             " KiB of locked memory to start, and the memlock limit is ", *limit / 1024, " KiB; ",
             kMemlockRemedy);
    }
    return adapter;
}

} // namespace

Resources::Resources(std::shared_ptr<Adapter> shared_adapter, const Settings& link_settings)
    : settings(link_settings),
      adapter(std::move(shared_adapter)),
      timeouts(*adapter, settings.peer_timeout),
      strict(choose_strict(*adapter, settings)),
      window(choose_window(*adapter, settings, strict)),
      completions(checked_for_memlock(*adapter, first_receive_buffers(strict, window)), strict),
      send_path(*adapter, adapter->cache(), adapter->probe_limits(completions.get()),
                completions.send_budget()),
      scratch_registration(adapter->cache().pin(send_path.sink.data, 1, Access::remote_read)),
      scratch{reinterpret_cast<uintptr_t>(send_path.sink.data), scratch_registration.keys().remote},
      receive_buffers(adapter->cache(),
                      {"receive buffers", kBufferSize, first_receive_buffers(strict, window)}) {
    if (!scratch_registration) {
        fail(scratch_registration.error(), explain_pin_failure(scratch_registration.error(), 1));
    }
    if (!strict) srq.emplace(*adapter, completions, receive_buffers);
}

void Resources::fetch_completions() noexcept {
    agenda.before_poll = true;
    if (completions.fetch_all()) return;
    settle_orphans();
    completions.fetch_all();
}

void Resources::settle_orphan(const ibv_wc& completion) noexcept {
    if (strict || is_send(completion)) return;
    if (srq->give_back(buffer_of(completion))) agenda.before_poll = true;
}

void Resources::settle_orphans() noexcept {
    if (!std::exchange(may_have_orphans, false)) return;
    completions.drop_from_backlog([&](const ibv_wc& completion) {
        const bool orphan = !queue_pairs.find(completion.qp_num);
        if (orphan) settle_orphan(completion);
        return orphan;
    });
}

} // namespace ibx::verbs
