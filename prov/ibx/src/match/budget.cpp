#include "match/budget.h"

#include <sys/mman.h>

#include "support/log.h"

namespace ibx {
namespace {

using wire::Backpressure;

// A pile that has grown by a step is weighed against the memory that the process may still have.
constexpr size_t kWeightStep = 512 << 10;
constexpr size_t kAmpleMemory = 4 << 20;
constexpr size_t kScarceMemory = 2 << 20; // for what is on its way already

bool can_map(size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start != MAP_FAILED && munmap(start, size) == 0;
}

// The budget may be more than ulimit allows. Senders should wait before any allocation fails, even one of the
// application's.
[[gnu::cold]] Backpressure level_for_memory() {
    if (can_map(kAmpleMemory)) return Backpressure::none;
    return can_map(kScarceMemory) ? Backpressure::envelopes_only : Backpressure::refuse_sends;
}

void tell(Peer& peer, Backpressure level) {
    peer.session.flow.backpressure_to_tell = level;
    flush_soon(peer);
}

} // namespace

// The last quarter of the budget is for inject-sized payloads. Larger ones that were already on their way
// must not use it up, or the one message that the receiver waits for could be refused.
Backpressure Budget::level_for(size_t (*weigh)(size_t)) const {
    const size_t most = peers_.settings.unexpected_bytes;
    const bool full = weigh(bytes_) >= most && weigh(injected_bytes_) >= most / 4;
    if (full || weigh(messages_) >= peers_.settings.unexpected_messages) return Backpressure::refuse_sends;
    return weigh(bytes_) >= most / 4 * 3 ? Backpressure::envelopes_only : Backpressure::none;
}

// Only peers that add to the pile are pushed back.
[[gnu::noinline]] void Budget::push_back(Peer& sender) {
    if (weight() >= weight_when_checked_ + kWeightStep) {
        weight_when_checked_ = weight();
        memory_level_ = level_for_memory();
    }
    level_ = std::max({level_, memory_level_, level_for([](size_t amount) { return amount; })});
    const Settings& settings = peers_.settings;
    ample_below_ = level_ != Backpressure::none
                       ? 0
                       : std::min({weight_when_checked_ + kWeightStep, settings.unexpected_bytes / 4 * 3,
                                   std::min(settings.unexpected_messages, SIZE_MAX / kWeightOfRecord) *
                                       kWeightOfRecord});
    if (level_ <= sender.session.flow.backpressure_to_tell) return;
    tell(sender, level_);
    if (level_ != Backpressure::refuse_sends || std::exchange(warned_, true)) return;
    log::error(peers_.name, " holds ", messages_, " messages (", bytes_,
               " bytes) that no receive has matched, so their senders must wait; post receives, or raise ",
               memory_level_ == Backpressure::refuse_sends        ? "the limit on memory (ulimit -v)"
               : messages_ >= peers_.settings.unexpected_messages ? "FI_IBX_UNEXPECTED_MESSAGES"
                                                                  : "FI_IBX_UNEXPECTED_BYTES");
}

// Relief comes an eighth below each threshold, so that it does not flutter.
[[gnu::noinline]] void Budget::relieve() {
    // The allocator keeps what was freed, so no check would show that there is room again.
    if (weight() <= weight_when_checked_ / 2) memory_level_ = Backpressure::none;
    const Backpressure eased =
        std::max(memory_level_, level_for([](size_t amount) { return amount + amount / 7; }));
    if (eased >= level_) return;
    level_ = eased;
    for (Peer& peer : peers_.all) {
        if (peer.session.flow.backpressure_to_tell > eased) tell(peer, eased);
    }
}

bool Budget::review() noexcept {
    if (memory_level_ != Backpressure::none) {
        if (can_map(kAmpleMemory)) memory_level_ = Backpressure::none;
        relieve();
        return false;
    }
    ample_below_ = 0;
    const size_t before = std::exchange(weight_when_checked_, std::min(weight_when_checked_, weight()));
    return before - weight_when_checked_ >= kAmpleMemory;
}

void on_backpressure(Peer& peer, const wire::Header& header) {
    if (header.detail > uint16_t(Backpressure::refuse_sends)) violation("a level of pressure is unknown");
    peer.session.flow.backpressure_heard = Backpressure(header.detail);
    flush_soon(peer);
}

} // namespace ibx
