// A ShmConnection's long copies, through frames, by the kernel and by a GPU, and the timing of some of them.

#include "link/shm/connection.h"

namespace ibx::shm {

void ShmConnection::fill(std::byte* to, const std::byte* from, size_t size) noexcept {
    const Trial trial = copier_.fill(to, from, size, writer_.advice());
    if (trial.fill != 0) writer_.mark_trial(trial);
}

bool ShmConnection::chooses_zero_copy(size_t length) noexcept {
    puts_off_reading_ = cma_.busy();
    return copier_.chooses_zero_copy(length, writer_.advice());
}

// Gives how long `copy` took, and tells the advisor whether the peer had data to take in meanwhile.
Duration ShmConnection::time_copy(auto copy) noexcept {
    const uint32_t peers_copies = peer_doorbell_.copies();
    const TimePoint start = now();
    copy();
    const Duration time = now() - start;
    advisor_.note_writer(peer_doorbell_.copies() != peers_copies || writer_.wants_room());
    return time;
}

void ShmConnection::drain(std::byte* to, Bytes payload, size_t length) noexcept {
    const auto copy = [&] {
        link_.doorbell.count_copy();
        copy_long(to, payload.data(), payload.size());
        link_.doorbell.count_copy();
    };
    const Trial trial = reader_.take_trial(payload.data(), payload.size());
    if (trial.fill == 0) return copy();
    advisor_.note_frame(length, payload.size(), trial, pace_of(time_copy(copy), payload.size()));
    publish_advice();
}

void ShmConnection::read_piece() noexcept {
    const size_t length = cma_.next_length();
    size_t copied = 0;
    const auto copy = [&] {
        link_.doorbell.count_copy();
        copied = cma_.copy_piece();
        link_.doorbell.count_copy();
    };
    // Timing costs two trips of a cache line, so it is spared where such copies are the rule.
    constexpr unsigned kReadsPerTiming = 4;
    if (advisor_.advice().zero_copy.holds(length) && ++kernel_reads_ % kReadsPerTiming != 0) {
        copy();
    } else if (const Duration time = time_copy(copy); copied > 0) {
        advisor_.note_zero_copy(length, pace_of(time, copied));
    }
    publish_advice();
}

void ShmConnection::start(Transfer& transfer) noexcept {
    cma_.add(transfer);
    request_slow_poll();
}

LinkEvent* ShmConnection::advance_transfers(LinkEvent* events) noexcept {
    // A long send polls. If each such poll also read, the peer would wait for this side's next RTS.
    const bool is_put_off = std::exchange(puts_off_reading_, false);
    // A peer that has closed may have reused its buffer, before it is read or meanwhile.
    if (!is_put_off && writer_.reader_state() != ReaderState::closed) read_piece();
    if (writer_.reader_state() == ReaderState::closed) cma_.fail_piece(FI_ECONNRESET);
    while (Transfer* transfer = cma_.take_finished()) {
        if (transfer->error == FI_ECONNRESET) peer_left();
        events->transfer = transfer;
        events = add(events, LinkEvent::Kind::transferred);
    }
    if (cma_.busy()) link_.wake(); // work is left, so the caller must not sleep on an empty batch
    return events;
}

void ShmConnection::watch_gpu_copy(Transfer& transfer, gpu::Copy& copy) noexcept {
    gpu_copies_.add(transfer, copy);
    request_slow_poll();
}

LinkEvent* ShmConnection::take_gpu_copies(LinkEvent* events) noexcept {
    gpu_copies_.take_ended([&](Transfer& transfer) {
        if (writer_.reader_state() == ReaderState::closed) {
            transfer.error = FI_ECONNRESET;
            peer_left();
        }
        events->transfer = &transfer;
        events = add(events, LinkEvent::Kind::transferred);
    });
    if (gpu_copies_.busy()) link_.wake(); // nothing signals a copy's end
    return events;
}

void ShmConnection::publish_advice() noexcept {
    Advice advice = advisor_.advice();
    advice.can_read = traits.can_read = cma_.permitted();
    reader_.advise(advice);
}

} // namespace ibx::shm
