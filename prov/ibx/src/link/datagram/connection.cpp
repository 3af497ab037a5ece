#include "link/datagram/connection.h"

#include <rdma/fi_errno.h>

namespace ibx::datagram {
namespace {

using Timers = TimerWheel<DatagramConnection>;

constexpr unsigned kTicksBeforeProbing = 2; // the peer's own timer may hold its ack for one
constexpr unsigned kLongestProbePause = 32;
constexpr Duration kLongestSilence = std::chrono::seconds(1);
constexpr unsigned kFewestSilentTicks = 8;
constexpr unsigned kSilencesPerStall = 4;

} // namespace

// Sending

std::byte* DatagramConnection::reserve(size_t size) noexcept {
    std::byte* const room =
        state_ == State::connected && sender_.has_room() ? sender_.reserve(size) : nullptr;
    if (room) return room;
    blocked_ = true;
    need_timer(); // in case it was memory that was lacking
    return nullptr;
}

void DatagramConnection::commit(FrameFlags flags) noexcept {
    sender_.commit(PacketType::data, flags.confirm);
    ++link_.counts.frames;
    transmit();
}

bool DatagramConnection::send(ShortFrame& frame) noexcept {
    Shared& link = link_;
    if (state_ != State::connected || timer_ticks_ != 1 || !sender_.takes_short() ||
        !link.qp.takes_short(frame)) [[unlikely]]
        return send_slow(frame);
    const Sender::Packet packet = sender_.next_short(frame);
    ++link.counts.frames;
    ++link.counts.packets;
    link.counts.bytes += frame.size;
    Header& header = link.qp.short_header();
    fill_header(header, PacketType::data);
    header.sequence = packet.sequence;
    header.stamp = packet.stamp;
    header.wants_report = packet.wants_report;
    if (!link.qp.send_short(frame, *peer_.path, peer_.peer_qp)) [[unlikely]]
        link.fail(kRefused);
    return true;
}

[[gnu::noinline, gnu::flatten]] bool DatagramConnection::send_slow(ShortFrame& frame) noexcept {
    std::byte* const room = reserve(frame.size);
    if (!room) return false;
    std::memcpy(room, frame.bytes, sizeof frame.bytes); // each small chunk has room for that
    commit({});
    return true;
}

bool DatagramConnection::send_notice(Bytes notice) noexcept {
    std::byte* const room = reserve(notice.size());
    if (!room) return false;
    std::ranges::copy(notice, room);
    sender_.commit(PacketType::notice, false);
    transmit();
    return true;
}

void DatagramConnection::start(Transfer& /*transfer*/) noexcept { assert(!"its traits allow no transfer"); }

void DatagramConnection::transmit() noexcept {
    need_timer();
    while (sender_.may_send() && (link_.qp.can_send() || find_slot())) {
        const Sender::Packet packet = sender_.next();
        Header header = header_for(packet.type);
        header.sequence = packet.sequence;
        header.stamp = packet.stamp;
        header.wants_report = packet.wants_report;
        ++link_.counts.packets;
        link_.counts.resends += packet.is_resent;
        link_.counts.bytes += packet.payload.size();
        link_.post(peer_, header, packet.payload);
    }
}

// If there is none, this runs again when a send has completed.
[[gnu::noinline]] bool DatagramConnection::find_slot() noexcept {
    if (link_.qp.can_send()) return true;
    if (!Hook<Waiting>::linked()) link_.starved.push_back(*this);
    return false;
}

void DatagramConnection::send_report_and_probe() noexcept {
    if (owes_report_ && find_slot()) {
        owes_report_ = false;
        const Report report = receiver_.report();
        ++link_.counts.reports;
        link_.post(peer_, header_for(PacketType::report), std::as_bytes(std::span(&report, 1)));
    }
    if (owes_probe_ && find_slot()) {
        owes_probe_ = false;
        Header header = header_for(PacketType::probe);
        header.stamp = sender_.stamp_probe();
        link_.post(peer_, header, {});
    }
}

void DatagramConnection::probe() noexcept {
    if (state_ != State::connected || std::exchange(awaits_report_, true)) return;
    owes_probe_ = true;
    send_report_and_probe();
    need_timer();
}

void DatagramConnection::keep_alive(Duration since_last) noexcept {
    using namespace std::chrono_literals;
    idle_milliseconds_ += since_last / 1ms;
    if (idle_milliseconds_ * 1ms >= std::min<Duration>(link_.settings.peer_timeout / 10, 1min)) probe();
}

bool DatagramConnection::drained() noexcept {
    if (state_ >= State::failed || sender_.is_drained()) return true;
    probe();
    return false;
}

std::optional<uint64_t> DatagramConnection::awaited_after() const {
    return awaits_peer() ? std::optional<uint64_t>(sender_.acked() + answers_) : std::nullopt;
}

bool DatagramConnection::is_at_rest() const {
    return state_ == State::connected && !awaits_peer() && receiver_.is_empty() && !owes_ack_ &&
           !owes_report_ && !withholds_credits_ && !Hook<Scheduled>::linked();
}

void DatagramConnection::withhold_credits(bool withhold) noexcept {
    if (std::exchange(withholds_credits_, withhold) == withhold || withhold) return;
    owes_report_ = true;
    schedule_and_wake();
}

// Receiving

void DatagramConnection::on_datagram(const Header& header, Bytes payload, const ibv_wc& completion) noexcept {
    const bool is_awaited = state_ == State::connected || state_ == State::accepting;
    if (!is_awaited || !sender_.is_plausible(header)) return void(++link_.counts.drops);
    if (state_ == State::accepting && !on_first_datagram(completion)) return;

    if (is_sequenced(header.type)) return on_sequenced(header, payload);
    take_acks(header);
    if (header.type == PacketType::goodbye) return go_down(FI_ECONNRESET, verbs::kPeerGone);
    if (header.type == PacketType::probe) {
        receiver_.note_stamp(header.stamp);
        return report_soon();
    }
    answers_ += std::exchange(awaits_report_, false);
    // With nothing more to send, only a probe can show that an overtaken packet is lost.
    const bool is_overtaken = sender_.on_report(header.ack, load<Report>(payload.data()));
    owes_probe_ |= is_overtaken && !sender_.may_send();
    if (owes_probe_ || sender_.may_send()) schedule();
}

void DatagramConnection::on_sequenced(const Header& header, Bytes payload) noexcept {
    using Outcome = Receiver::Outcome;
    Receiver::Frame frame;
    const bool had_gap = receiver_.has_gap();
    const Outcome outcome = receiver_.take(header, payload, frame);
    if (outcome == Outcome::outside_window) return void(++link_.counts.drops);
    take_acks(header);
    link_.counts.duplicates += outcome == Outcome::duplicate;
    // The peer should hear at once of a gap, of its end, and that an ack has been lost.
    note_arrival(header.wants_report || had_gap || receiver_.has_gap() || outcome == Outcome::duplicate);
    on_outcome(outcome, frame);
}

void DatagramConnection::on_outcome(Receiver::Outcome outcome, const Receiver::Frame& frame) noexcept {
    link_.has_work |= link_.chunks.has_spent();
    if (outcome == Receiver::Outcome::too_long)
        return go_down(EPROTO, "the peer sent a frame that is longer than agreed");
    if (outcome != Receiver::Outcome::frame) return;
    if (frame.type == PacketType::data) deliver(frame.bytes);
    if (frame.type == PacketType::notice)
        link_.events.add(this, LinkEvent::Kind::notice, frame.bytes.size()).frame = frame.bytes.data();
}

void DatagramConnection::report_soon() noexcept {
    owes_report_ = true;
    schedule();
}

void DatagramConnection::schedule_and_wake() noexcept {
    schedule();
    link_.need_poll();
}

// Each call gives a few events at most, and leaves the connection scheduled if it has more.
void DatagramConnection::progress() noexcept {
    using enum LinkEvent::Kind;
    if (confirmed_ > 0) link_.events.add(this, confirmed, std::exchange(confirmed_, 0));
    if (state_ == State::failed) {
        enter(State::down);
        link_.events.add(this, down);
    }
    if (state_ == State::replied) {
        up_reported_ = true;
        link_.events.add(this, up);
        enter(State::connected);
    }
    if (state_ != State::connected) return;

    if (receiver_.has_due()) {
        Receiver::Frame frame;
        const Receiver::Outcome outcome = receiver_.take_due(frame);
        on_outcome(outcome, frame);
        if (outcome <= Receiver::Outcome::taken) return report_soon();
    }
    if (sender_.may_send()) transmit();
    send_report_and_probe();
    if (blocked_ && sender_.has_room()) {
        blocked_ = false;
        link_.events.add(this, writable);
    }
}

// Timers

void DatagramConnection::set_timer(unsigned ticks) noexcept {
    timer_ticks_ = ticks;
    link_.timers.set(*this, ticks);
    if (!link_.timers.is_ticking()) link_.remind();
}

// A timer that is set for longer is watching a silent peer, and stays as it is until that is heard.
[[gnu::noinline]] void DatagramConnection::hasten_timer() noexcept {
    if (state_ == State::connected && (timer_ticks_ == 0 || heard_)) set_timer(1);
}

void DatagramConnection::on_timer() noexcept {
    const unsigned ticks = std::exchange(timer_ticks_, 0);
    if (state_ == State::dialling && resolving_route_) return set_timer(ticks);
    if (state_ == State::dialling) return free_call_slot();
    if (state_ == State::accepting) return await_caller(ticks);
    if (state_ != State::connected) return;
    idle_milliseconds_ = 0;
    owes_report_ |= owes_ack_;
    watch_peer(ticks);
    if (owes_report_ || owes_probe_ || blocked_ || receiver_.has_due()) schedule_and_wake();
}

unsigned DatagramConnection::most_silent_ticks() const {
    const Duration timeout = link_.settings.peer_timeout;
    const Duration silence = std::min(std::min(timeout / 6, kLongestSilence) * stretch_, timeout / 2);
    return std::max<unsigned>(silence / link_.settings.datagram_tick, kFewestSilentTicks);
}

// Nothing tells this side of a caller that has given up.
void DatagramConnection::await_caller(unsigned ticks) noexcept {
    silent_ticks_ += ticks;
    if (silent_ticks_ >= kSilencesPerStall * most_silent_ticks())
        return go_down(FI_ECONNRESET, "the handshake was broken off");
    set_timer(std::min(most_silent_ticks(), Timers::kLongest));
}

// A peer that acknowledges nothing is probed, ever less often, and its report shows what has been lost.
void DatagramConnection::watch_peer(unsigned ticks) noexcept {
    const bool advanced = std::exchange(acked_at_timer_, sender_.acked()) != sender_.acked();
    const bool heard = std::exchange(heard_, false);
    if (advanced || !awaits_peer()) {
        stalled_ticks_ = silent_ticks_ = 0;
        return awaits_peer() ? set_timer(1) : sender_.restart();
    }
    const unsigned limit = most_silent_ticks();
    silent_ticks_ = heard ? 0 : silent_ticks_ + ticks;
    stalled_ticks_ += ticks;
    if (sender_.is_held_back() || sender_.is_drained())
        stalled_ticks_ = std::min<unsigned>(stalled_ticks_, limit);
    if (silent_ticks_ >= limit || stalled_ticks_ >= kSilencesPerStall * limit) {
        link_.qp.paths.distrust(*peer_.path);
        if (silent_ticks_ >= limit) return go_down(FI_ETIMEDOUT, "the peer does not answer datagrams");
        return go_down(FI_ETIMEDOUT,
                       "the path loses all long datagrams; check that its MTU is that of the ports");
    }
    owes_probe_ |= stalled_ticks_ >= kTicksBeforeProbing;
    // The key is random, so a crowd that has been dropped together does not come back together.
    const unsigned pause = std::min({unsigned{stalled_ticks_}, kLongestProbePause, limit / 4});
    set_timer(pause - (peer_.key >> stalled_ticks_ % 32) % (pause / 2 + 1));
}

} // namespace ibx::datagram
