#pragma once

#include <algorithm>
#include <cassert>

#include "link/verbs/paths/data_path.h"

// A link's one completion queue (CQ), for the sends and receives of all its QPs, with its completion channel.
// It cannot overrun: an unsignalled WR completes too when it fails, so an entry is set aside for every
// unretired send WR (the send budget) and every receive buffer.
namespace ibx::verbs {

class Cq {
public:
    static constexpr int kBatch = 32;

    // Chooses the link's data path too, as that may need a CQ which the adapter refuses.
    Cq(const Adapter& adapter, const Settings& settings, bool private_receives);
    ~Cq();
    // What the memlock limit counts for it, where that is known.
    static size_t pinned_bytes(const Adapter& adapter, bool private_receives);

    // The next batch, oldest first. It is valid until the next call of any function here that polls.
    std::span<const ibv_wc> take() noexcept {
        if (has_backlog()) return take_from_backlog();
        return polled(path_->calls().poll(get(), kBatch, entries_.get()));
    }
    // The same in two steps, when there is known to be no backlog. A negative count is a failure. While
    // completions come singly, this does not look for a second.
    int poll() noexcept {
        assert(!has_backlog());
        return usual_poll_(get(), usual_batch_, entries_.get());
    }
    // Tells of a batch that is not the usual single frame. Now and then a lone completion makes poll() look
    // further, or it would not notice when a stream of them begins.
    void note_batch(size_t size) noexcept {
        const bool singly = size == 1 && ++lone_batches_ % kLoneBatchesBeforeLook != 0;
        usual_poll_ = singly ? path_->calls().poll_one : path_->calls().poll;
        usual_batch_ = singly ? 1 : kBatch;
    }
    std::span<const ibv_wc> polled(int count) noexcept {
        if (count < 0) unreadable_ = true;
        return {entries_.get(), size_t(std::max(count, 0))};
    }

    // Moves all that the adapter has reported into the backlog, where take() finds it first. False if
    // the backlog is full.
    bool fetch_all() noexcept;
    bool has_backlog() const { return backlog_begin_ != backlog_end_; }
    bool unreadable() const { return unreadable_; }

    // Takes out of the backlog each entry for which `drop` is true.
    void drop_from_backlog(auto drop) { backlog_end_ = std::remove_if(backlog_begin_, backlog_end_, drop); }

    // Clears fd(), and has the next new entry make it readable. False if the adapter refuses.
    bool arm() noexcept;
    int fd() const { return channel_->fd; }

    unsigned send_budget() const { return send_budget_; }
    unsigned receive_room() const { return capacity_ - send_budget_ - receives_; }
    void hold_for_receives(unsigned count); // grows the queue, or throws Failure
    void release_from_receives(unsigned count) noexcept {
        assert(count <= receives_);
        receives_ -= count;
    }

    DataPath& path() const { return *path_; }
    ibv_cq* get() const { return cq_.get(); }
    // Keeps the adapter's protection domain alive too, and so all that a queue pair with no SRQ needs.
    const std::shared_ptr<ibv_cq>& shared() const { return cq_; }

private:
    static constexpr unsigned kLoneBatchesBeforeLook = 16;

    void open_on(std::shared_ptr<DataPath> path);
    std::span<const ibv_wc> take_from_backlog() noexcept;
    void move_backlog_to(ibv_wc* start) noexcept;

    std::shared_ptr<ibv_comp_channel> channel_;
    std::shared_ptr<DataPath> path_;
    DataCalls::Poll usual_poll_ = nullptr;
    int usual_batch_ = kBatch;
    unsigned lone_batches_ = 0;
    std::shared_ptr<ibv_cq> cq_;
    unsigned most_;
    unsigned capacity_;
    unsigned send_budget_;
    unsigned receives_ = 0;
    std::unique_ptr<ibv_wc[]> entries_; // as many as the queue holds, though few are ever touched
    ibv_wc* backlog_begin_ = nullptr;
    ibv_wc* backlog_end_ = nullptr;
    bool unreadable_ = false;
};

} // namespace ibx::verbs
