#include "link/verbs/transfer_queue.h"

#include <rdma/fi_errno.h>

#include <algorithm>

namespace ibx::verbs {
namespace {

// On iWARP only completions show that the peer lives, so a very long transfer is signalled once in this many
// bytes.
constexpr uint32_t kIwarpStride = 64 << 20;

struct Progress {
    uint64_t size;
    uint64_t added;         // bytes
    uint64_t sequence : 56; // of the last work request so far
    bool needs_read : 8;
    PoolBuffer* bounce_buffer;
    uint32_t first_packet; // how many came before it
};
static_assert(sizeof(Progress) <= sizeof(Transfer::link_state));

Progress& progress_of(Transfer& transfer) {
    return *std::launder(reinterpret_cast<Progress*>(transfer.link_state));
}
const Progress& progress_of(const Transfer& transfer) { return progress_of(const_cast<Transfer&>(transfer)); }

bool is_write(const Transfer& transfer) { return transfer.direction == Transfer::Direction::write; }

// A position in a list of fragments.
class Cursor {
public:
    Cursor(const Fragment* first, uint64_t offset) : fragment_(first), offset_(offset) {
        while (offset_ >= fragment_->length) offset_ -= fragment_++->length;
    }

    uint64_t address() const { return fragment_->address + offset_; }
    uint64_t left() const { return fragment_->length - offset_; }
    uint32_t key() const { return fragment_->key; }

    void advance(uint64_t bytes) {
        offset_ += bytes;
        if (offset_ < fragment_->length) return;
        ++fragment_;
        offset_ = 0;
    }

private:
    const Fragment* fragment_;
    uint64_t offset_;
};

// Gives the request as much of `most` bytes as its entries hold, and says how much that is.
uint32_t fill_sges(ibv_send_wr& wr, int most_sges, Cursor& local, uint32_t most) {
    uint32_t size = 0;
    int count = 0;
    do {
        const auto length = uint32_t(std::min<uint64_t>(local.left(), most - size));
        wr.sg_list[count++] = {local.address(), length, local.key()};
        local.advance(length);
        size += length;
    } while (size < most && count < most_sges);
    wr.num_sge = count;
    return size;
}

void copy_bounced(const Transfer& transfer, std::byte* bounce_buffer) {
    for (const Fragment& fragment : std::span(transfer.local, transfer.local_count)) {
        auto* memory = reinterpret_cast<std::byte*>(fragment.address);
        if (is_write(transfer)) {
            std::memcpy(bounce_buffer, memory, fragment.length);
        } else {
            std::memcpy(memory, bounce_buffer, fragment.length);
        }
        bounce_buffer += fragment.length;
    }
}

} // namespace

bool TransferQueue::add_if_inline(Transfer& transfer) {
    const Fragment& local = transfer.local[0];
    if (!transfer.bounced || !is_write(transfer) || transfer.local_count != 1 || transfer.remote_count != 1 ||
        local.length > path_.limits.inline_bytes || !sends_.has_room(1) || is_too_early(transfer))
        [[unlikely]] {
        return false;
    }
    const uint32_t first_packet = sends_.packets();
    ibv_send_wr& wr = sends_.add(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE);
    path_.counts.bytes += local.length;
    wr.wr.rdma = {transfer.remote[0].address, transfer.remote[0].key};
    wr.num_sge = 1;
    *wr.sg_list = {local.address, uint32_t(local.length)};
    new (transfer.link_state)
        Progress{local.length, local.length, sends_.posted(), false, nullptr, first_packet};
    transfer.error = 0;
    set_in_flight(transfer, true);
    return true;
}

void TransferQueue::push(Transfer& transfer) {
    new (transfer.link_state) Progress{.size = transfer.size()};
    transfer.error = 0;
    waiting_.push_back(transfer);
}

// The CPU copies what is inline, and registered memory may lie on a GPU.
bool TransferQueue::is_inline(const Transfer& transfer) const {
    return transfer.bounced && is_write(transfer) && progress_of(transfer).size <= path_.limits.inline_bytes;
}

bool TransferQueue::has_write_in_flight() const {
    for (const Transfer& transfer : in_flight_) {
        if (transfer.once) return true;
    }
    return has_waiting() && waiting_.front().once && progress_of(waiting_.front()).added > 0;
}

unsigned TransferQueue::room_for_next() const {
    const Transfer& transfer = waiting_.front();
    const uint64_t splits = progress_of(transfer).size / sends_.max_wr_bytes;
    return std::min<uint64_t>(transfer.local_count + transfer.remote_count - 1 + splits,
                              path_.limits.slots / 2);
}

TransferQueue::Outcome TransferQueue::add_next() {
    if (!sends_.has_room(room_for_next())) return Outcome::no_room;
    Transfer& transfer = waiting_.front();
    if (is_too_early(transfer)) return Outcome::too_early;
    const Progress& progress = progress_of(transfer);
    const Fragment* local = transfer.local;
    Fragment bounced;
    if (transfer.bounced && !is_inline(transfer)) {
        if (!take_bounce_buffer(transfer)) return Outcome::no_buffer;
        bounced = {reinterpret_cast<uintptr_t>(progress.bounce_buffer->data), progress.size,
                   progress.bounce_buffer->keys.local};
        local = &bounced;
    }
    const bool whole = add_wrs(transfer, local);
    sends_.inside_transfer = !whole && !path_.iwarp;
    if (!whole) {
        sends_.signal_doorbell();
        return Outcome::no_room;
    }
    set_in_flight(waiting_.pop_front(), is_inline(transfer));
    return Outcome::added;
}

bool TransferQueue::take_bounce_buffer(Transfer& transfer) {
    PoolBuffer*& bounce_buffer = progress_of(transfer).bounce_buffer;
    if (bounce_buffer) return true;
    bounce_buffer = path_.buffers.take();
    if (bounce_buffer && is_write(transfer)) copy_bounced(transfer, bounce_buffer->data);
    return bounce_buffer;
}

// One work request has one remote range and key, and any local ones.
bool TransferQueue::add_wrs(Transfer& transfer, const Fragment* local_fragments) {
    Progress& progress = progress_of(transfer);
    Cursor local(local_fragments, progress.added);
    Cursor remote(transfer.remote, progress.added);
    const SendLimits& limits = path_.limits;
    const uint32_t longest = path_.iwarp ? std::min(limits.bytes, kIwarpStride) : sends_.max_wr_bytes;
    const unsigned flags = is_inline(transfer) ? IBV_SEND_INLINE : 0;
    const ibv_wr_opcode opcode = is_write(transfer) ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    if (progress.added == 0) progress.first_packet = sends_.packets();
    do {
        ibv_send_wr& wr = sends_.add(opcode, flags);
        if (!is_write(transfer)) sends_.note_read();
        wr.wr.rdma = {remote.address(), remote.key()};
        const uint32_t size = fill_sges(wr, is_write(transfer) ? limits.sges : limits.read_sges, local,
                                        std::min<uint64_t>(remote.left(), longest));
        sends_.note_size(size);
        if (size == kIwarpStride && path_.iwarp) sends_.signal_now();
        remote.advance(size);
        progress.added += size;
    } while (progress.added < progress.size && sends_.has_room(1));
    progress.sequence = sends_.posted();
    return progress.added == progress.size;
}

// On iWARP a write's completion does not say that it arrived, or even that its pages are free again.
void TransferQueue::set_in_flight(Transfer& transfer, bool is_inline) {
    in_flight_.push_back(transfer);
    const bool may_stay_unsignalled = transfer.quiet && is_inline;
    if (!is_write(transfer)) {
        if (path_.iwarp)
            sends_.signal_now(); // a later WR's completion would not prove that this READ is done
    } else if (transfer.visible || (path_.iwarp && !may_stay_unsignalled)) {
        progress_of(transfer).needs_read = true;
        sends_.follow_with_read();
        if (!is_inline) sends_.signal_doorbell();
    } else if (!may_stay_unsignalled) {
        sends_.signal_doorbell();
    } else if (path_.iwarp) {
        progress_of(transfer).needs_read = true; // any later one will do
    }
}

Transfer* TransferQueue::take_finished() {
    if (has_in_flight()) {
        Transfer& transfer = in_flight_.front();
        const Progress& progress = progress_of(transfer);
        if (progress.sequence <= (progress.needs_read ? sends_.answered() : sends_.retired())) {
            if (progress.bounce_buffer && !is_write(transfer))
                copy_bounced(transfer, progress.bounce_buffer->data);
            release(transfer);
            return &transfer;
        }
    }
    if (refused_.empty()) return nullptr;
    Transfer& transfer = refused_.front();
    transfer.error = FI_EACCES;
    release(transfer);
    return &transfer;
}

void TransferQueue::refuse_wr(uint64_t sequence) {
    for (Transfers* list : {&in_flight_, &waiting_}) {
        for (Transfer& transfer : *list) {
            if (progress_of(transfer).sequence < sequence) continue;
            if (transfer.tentative) {
                transfer.error = FI_EACCES;
                return;
            }
            sends_.refused_packets +=
                std::min<uint64_t>(progress_of(transfer).added >> sends_.mtu_shift, kPsnMask);
            transfer.unlink();
            return refused_.push_back(transfer);
        }
    }
}

void TransferQueue::strand(Stranded& stranded) {
    stranded.packets_ = sends_.packets();
    stranded.max_wr_bytes_ = sends_.max_wr_bytes;
    stranded.sges_ = path_.limits.sges;
    stranded.mtu_shift_ = sends_.mtu_shift;
    stranded.iwarp_ = path_.iwarp;
    stranded.most_missing_ =
        sends_.refused_packets + uint64_t{sends_.unretired()} * packets_for(kBufferSize, sends_.mtu_shift);
    for (Transfers* list : {&in_flight_, &waiting_}) {
        for (Transfer& transfer : *list) {
            stranded.most_missing_ += progress_of(transfer).added >> sends_.mtu_shift;
            release(transfer);
            stranded.transfers.push_back(transfer);
        }
    }
}

bool Stranded::may_be_refused(const Transfer& transfer) const {
    return iwarp_ && progress_of(transfer).added > 0;
}

// Packets land in order, so the peer's count of them marks a point in the WRs. This cuts the write again as
// add_wrs() did, up to that point.
std::optional<uint64_t> Stranded::landed(const Transfer& write, Arrivals at_peer) const {
    const Progress& progress = progress_of(write);
    if (progress.added == 0 || at_peer.kind == Arrivals::Kind::none) return 0;
    const uint32_t missing = (packets_ - at_peer.packets) & kPsnMask;
    if (at_peer.kind != Arrivals::Kind::counted || most_missing_ > kPsnMask || missing > most_missing_)
        return std::nullopt;

    const Fragment bounced{0, progress.size};
    Cursor local(progress.bounce_buffer ? &bounced : write.local, 0);
    Cursor remote(write.remote, 0);
    ibv_sge sges[kMaxFragments];
    ibv_send_wr wr{.sg_list = sges};
    uint64_t bytes = 0;
    for (auto left = int32_t(packets_ - missing - progress.first_packet);
         left > 0 && bytes < progress.added;) {
        const uint32_t size = fill_sges(wr, sges_, local, std::min<uint64_t>(remote.left(), max_wr_bytes_));
        remote.advance(size);
        bytes += std::min<uint64_t>(size, uint64_t(left) << mtu_shift_);
        left -= packets_for(size, mtu_shift_);
    }
    return bytes;
}

void TransferQueue::abandon() {
    for (Transfers* list : {&waiting_, &in_flight_, &refused_}) {
        for (Transfer& transfer : *list) release(transfer);
    }
}

void TransferQueue::release(Transfer& transfer) {
    transfer.unlink();
    if (PoolBuffer* bounce_buffer = progress_of(transfer).bounce_buffer) {
        path_.buffers.give(bounce_buffer);
        path_.replenished = true;
    }
}

} // namespace ibx::verbs
