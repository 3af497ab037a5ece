#include "link/rails/quota.h"

namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr size_t kUsualBound = 256;
constexpr size_t kSharesOfAnAdapter = 256; // 128 ranks, each with two queue pairs for a peer
constexpr size_t kFewestWanted = 16;
constexpr Duration kReservedFor = 35s; // past the longest pause between two dials
constexpr Duration kLoweredFor = 10s;
constexpr Duration kPatienceBetweenTurns = 100ms;
constexpr Duration kLongestWait = 1s;

} // namespace

Quota::Quota(const Settings& settings, size_t max_qp, std::atomic<size_t>& sharers)
    : chosen_bound_(settings.max_connections),
      domains_share_(std::max(max_qp / kSharesOfAnAdapter, std::min(max_qp / 4, kFewestWanted))),
      sharers_(sharers) {
    ++sharers_;
}

size_t Quota::bound() const {
    if (chosen_bound_) return *chosen_bound_;
    const size_t part = std::max<size_t>(domains_share_ / sharers_.load(std::memory_order_relaxed), 1);
    return std::min({part, domains_share_, kUsualBound});
}

void Quota::reserve_for_the_busy(TimePoint now) { reserved_until_ = now + kReservedFor; }

bool Quota::lets_in(TimePoint waiting_since, TimePoint now) {
    if (has_room() || held_ == 0) return true;
    if (now < std::max(waiting_since, last_turn_) + kPatienceBetweenTurns &&
        now < waiting_since + kLongestWait)
        return false;
    last_turn_ = now;
    return true;
}

void Quota::on_refusal(const Rail& rail, TimePoint now) noexcept {
    lowered_to_ = std::min(ceiling(), held_ * 3 / 4);
    lowered_until_ = now + kLoweredFor;
    if (refusals++ > 0) return;
    log::error(
        rail.port.device, " refuses a queue pair beside this domain's ", held_,
        " connections, so the job goes on with fewer, and more slowly; lower FI_IBX_MAX_CONNECTIONS, or "
        "raise the memlock limit");
}

} // namespace ibx::rails
