#include "link/shm/ring.h"

#include <sys/mman.h>

#include <bit>

#include "link/link.h"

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
    budget_ -= width_;
    borrowed_ += width_;
    width_ *= 2;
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
    const std::optional<uint32_t> offset = bulk_.take(size);
    if (!offset) return nullptr;
    assert(*offset + size <= lane_.bulk_bytes);
    reserved_ = size | *offset / kCacheLine << 16;
    bulk_used_ = true;
    if (size < kLongFill) prefetch_bulk(size);
    return lane_.bulk + *offset;
}

// Prefetches as much for later frames as this one has taken. Long frames need none, as a long copy starts the
// hardware's prefetcher.
void RingWriter::prefetch_bulk(uint32_t size) const {
    constexpr uint32_t kBytesAhead = 1024;
    for (uint32_t line = 0; line < size; line += kCacheLine) {
        prefetch_for_writing(lane_.bulk[(bulk_.head() + kBytesAhead + line) & (bulk_.width() - 1)]);
    }
}

std::byte* RingWriter::reserve_widening(uint32_t size) {
    if (size > sizeof Slot::frame) {
        bulk_.widen_for(size);
        bulk_.widen_if_busy(lane_.bulk_bytes);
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
