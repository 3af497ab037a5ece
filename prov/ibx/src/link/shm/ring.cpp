#include "link/shm/ring.h"

#include <sys/mman.h>

#include <bit>

namespace ibx::shm {

bool RingReader::free_bulk_if_asked() {
    const SlotHeader header = lane_.ring->slots[at_.index].header.load(std::memory_order_acquire);
    if (header.lap != at_.lap || header.size != kFreeBulk) return false;
    madvise(lane_.bulk, lane_.bulk_bytes, MADV_REMOVE);
    at_.advance();
    return true;
}

// With room for three, one frame always fits an empty window, wherever its head stands.
void BulkWindow::widen_for(uint32_t frame_size) { width_ = std::max(width_, std::bit_ceil(3 * frame_size)); }

void BulkWindow::widen_if_busy(uint32_t most) {
    const bool wrapped = head_ < tail_;
    const uint32_t in_use = head_ - tail_ + (wrapped ? width_ : 0);
    const bool last_widening_unused = wrapped && tail_ <= width_ / 2;
    if (in_use <= width_ / 4 || last_widening_unused || width_ >= most || budget_ < width_) return;
    borrow(width_);
}

void BulkWindow::widen_for_gaps() {
    if (!has_room_for_gaps() && budget_ >= kWidthForGaps) borrow(kWidthForGaps - width_);
}

void BulkWindow::borrow(uint32_t bytes) {
    budget_ -= bytes;
    borrowed_ += bytes;
    width_ += bytes;
}

void BulkWindow::reset() {
    budget_ += borrowed_;
    head_ = tail_ = borrowed_ = 0;
    width_ = kLeastWidth;
}

bool RingWriter::refresh() {
    const uint32_t consumed = lane_.ring->consumed.load();
    if (consumed == consumed_) return true;
    if (consumed - consumed_ > in_flight()) return false;
    consumed_ = consumed;
    const uint32_t last_consumed = (at_.index + kSlots - 1 - in_flight()) % kSlots;
    bulk_.free_up_to(bulk_heads_[last_consumed] * kCacheLine);
    return true;
}

std::byte* RingWriter::reserve(uint32_t size) {
    // A frame that fits two slots waits for them, if the window can ever hold both, as the bulk area is
    // slower.
    const bool fits_slots = size <= sizeof Slot::frame || (suits_pair(size) && window_ >= 2);
    if (fits_slots || in_flight() >= window_) return reserve_in_slots(size);
    // A processor that reads one frame also fetches the lines around it. If those are the next frame's, it
    // takes them from the writer, which can double the cost of a short frame.
    constexpr uint32_t kGap = 1024;
    const bool is_short = size < kLongFill;
    const uint32_t room = in_whole_lines(size) + (is_short && bulk_.has_room_for_gaps() ? kGap : 0);
    const std::optional<uint32_t> position = bulk_.take(room);
    if (!position) return nullptr;
    std::byte* const frame = in_bulk(*position, size);
    reserved_ = size | (frame - lane_.bulk) / kCacheLine << 16;
    bulk_used_ = true;
    if (is_short) prefetch_next_in_bulk(size, room); // a long copy starts the hardware's prefetcher
    return frame;
}

// The window runs down from the end of the area. So a reader that fetches past the end of one frame gets an
// older one, and not the one that is being written.
std::byte* RingWriter::in_bulk(uint32_t position, uint32_t size) const {
    assert(position + in_whole_lines(size) <= lane_.bulk_bytes);
    return lane_.bulk + lane_.bulk_bytes - position - in_whole_lines(size);
}

// The next frame is most likely as long as this one.
void RingWriter::prefetch_next_in_bulk(uint32_t size, uint32_t room) const {
    const std::byte* const next = in_bulk(bulk_.head() + room <= bulk_.width() ? bulk_.head() : 0, size);
    for (uint32_t line = 0; line < size; line += kCacheLine) prefetch_for_writing(next[line]);
}

std::byte* RingWriter::reserve_widening(uint32_t size) {
    if (size > sizeof Slot::frame) {
        bulk_.widen_for(size);
        // Short frames seem to queue up far more than they do, because of their gaps.
        constexpr uint32_t kMostForShortFrames = 256 << 10;
        bulk_.widen_if_busy(size < kLongFill ? std::min(kMostForShortFrames, lane_.bulk_bytes)
                                             : lane_.bulk_bytes);
        const bool gains_by_gaps = size > kMaxPairedFrame && size < kLongFill;
        if (gains_by_gaps && reader_state() == ReaderState::polling) bulk_.widen_for_gaps();
    }
    return reserve(size);
}

void RingWriter::want_room() {
    wants_room_ = true;
    stuck_at_ = consumed_;
    lane_.ring->wants_room.exchange(1);
}

void RingWriter::stop_wanting_room() {
    wants_room_ = false;
    lane_.ring->wants_room.store(0, std::memory_order_relaxed);
}

bool RingWriter::has_idle_bulk() {
    return !std::exchange(bulk_used_, false) && bulk_.widened() && in_flight() == 0;
}

void RingWriter::free_bulk() {
    madvise(lane_.bulk, lane_.bulk_bytes, MADV_REMOVE);
    bulk_.reset();
}

void RingWriter::ask_reader_to_free_bulk() {
    bulk_.reset();
    bulk_.block();
    publish(lane_.ring->slots[at_.index], {at_.lap, kFreeBulk});
}

} // namespace ibx::shm
