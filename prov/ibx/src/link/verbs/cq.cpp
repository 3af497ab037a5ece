#include "link/verbs/cq.h"

#include "link/verbs/paths/mlx5/direct_path.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/threads/fork.h"

namespace ibx::verbs {
namespace {

constexpr unsigned kSendBudget = 4096;

// Adapters add one entry and round up to a power of two. Private receives grow with the number of peers,
// and not every adapter can resize a queue.
constexpr unsigned kUsualCapacity = 8191;
constexpr unsigned kCapacityForPrivateReceives = 32767;

unsigned first_capacity(const Adapter& adapter, bool private_receives) {
    return std::min<unsigned>(adapter.attributes().max_cqe,
                              private_receives ? kCapacityForPrivateReceives : kUsualCapacity);
}

} // namespace

Cq::Cq(const Adapter& adapter, const Settings& settings, bool private_receives)
    : channel_(share<ibv_destroy_comp_channel>(
          checked(ibv_create_comp_channel(adapter.context()), "creating a completion channel"),
          adapter.shared_pd())),
      most_(adapter.attributes().max_cqe),
      capacity_(first_capacity(adapter, private_receives)),
      send_budget_(std::min(kSendBudget, (capacity_ + 1) / 2)),
      entries_(new ibv_wc[capacity_]) {
    try {
        if (settings.mlx5_direct && adapter.is_mlx5())
            open_on(mlx5::open_direct_path(adapter, private_receives));
    } catch (const Failure& failure) {
        log::error("FI_IBX_MLX5_DIRECT is ignored on ", adapter.port().device, ": ", failure.what());
    }
    if (!cq_) open_on(std::make_shared<DataPath>(adapter));
    adopt_descriptor(fd());
}

void Cq::open_on(std::shared_ptr<DataPath> path) {
    cq_ = path->create_cq(capacity_, channel_);
    path_ = std::move(path);
    usual_poll_ = path_->calls().poll;
}

size_t Cq::pinned_bytes(const Adapter& adapter, bool private_receives) {
    constexpr size_t kMlx5EntrySize = 64;
    return adapter.is_mlx5() ? (first_capacity(adapter, private_receives) + 1) * kMlx5EntrySize : 0;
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
        const int count = path_->calls().poll(get(), end - backlog_end_, backlog_end_);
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
    return path_->arm(get(), events);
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
