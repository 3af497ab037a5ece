#include "link/verbs/cq.h"

#include "support/failure.h"
#include "support/threads/fork.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kSendBudget = 4096;

// Adapters add one entry and round up to a power of two. Private receives grow with the number of peers,
// and not every adapter can resize a queue.
constexpr unsigned kUsualCapacity = 8191;
constexpr unsigned kCapacityForPrivateReceives = 32767;

} // namespace

Cq::Cq(const Adapter& adapter, DataPath& path, bool private_receives)
    : channel_(share<ibv_destroy_comp_channel>(
          checked(ibv_create_comp_channel(adapter.context()), "creating a completion channel"),
          adapter.shared_pd())),
      path_(path),
      calls_(path.calls()),
      most_(adapter.attributes().max_cqe),
      capacity_(std::min(most_, private_receives ? kCapacityForPrivateReceives : kUsualCapacity)),
      send_budget_(std::min(kSendBudget, (capacity_ + 1) / 2)),
      entries_(new ibv_wc[capacity_]) {
    cq_ = path.create_cq(capacity_, channel_);
    usual_poll_ = calls_.poll;
    adopt_descriptor(fd());
}

Cq::~Cq() { close_in_children(fd(), false); }

std::span<const ibv_wc> Cq::take_from_backlog() noexcept {
    const std::span batch(backlog_begin_, std::min<size_t>(kBatch, backlog_end_ - backlog_begin_));
    backlog_begin_ += batch.size();
    return batch;
}

void Cq::move_backlog_to(ibv_wc* start) noexcept {
    const size_t count = backlog_end_ - backlog_begin_;
    if (count > 0) std::memmove(start, backlog_begin_, count * sizeof *start);
    backlog_begin_ = start;
    backlog_end_ = start + count;
}

bool Cq::fetch_all() noexcept {
    ibv_wc* const end = entries_.get() + capacity_;
    for (;;) {
        if (!has_backlog() || backlog_end_ == end) move_backlog_to(entries_.get());
        if (backlog_end_ == end) return false;
        const int count = calls_.poll(get(), end - backlog_end_, backlog_end_);
        unreadable_ |= count < 0;
        if (count <= 0) return true;
        backlog_end_ += count;
    }
}

bool Cq::arm() noexcept {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    unsigned events = 0;
    for (; ibv_get_cq_event(channel_.get(), &cq, &context) == 0; ++events) ibv_ack_cq_events(cq, 1);
    return path_.arm(get(), events);
}

void Cq::hold_for_receives(unsigned count) {
    if (count > receive_room()) {
        const unsigned needed = capacity_ + count - receive_room();
        const unsigned wanted = std::min(most_, std::max(needed, 2 * capacity_ + 1));
        std::unique_ptr<ibv_wc[]> entries(new ibv_wc[wanted]);
        if (wanted < needed || ibv_resize_cq(get(), wanted) != 0) {
            fail(FI_ENOSPC, "the completion queue cannot grow past ", capacity_,
                 " entries for another peer's receive buffers; lower FI_IBX_CREDITS");
        }
        move_backlog_to(entries.get());
        entries_ = std::move(entries);
        capacity_ = wanted;
    }
    receives_ += count;
    assert(send_budget_ + receives_ <= capacity_);
}

} // namespace ibx::verbs
