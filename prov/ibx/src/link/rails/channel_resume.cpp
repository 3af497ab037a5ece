#include "link/rails/channel.h"
#include "support/failure.h"

// How a Channel notices that a lane is dead, fences it, and goes on where it stopped.
namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr Duration kStallBeforeProbing = 200ms;
constexpr Duration kLongestAccept = 10s;
constexpr char kCut[] = "its path is cut";

// A path can come up and break again for ever, as when it drops large packets only.
constexpr uint8_t kMostFruitlessBreaks = 32;
constexpr uint8_t kBreaksPerTimeout = 6; // one that has taken the adapter's whole patience counts as so many
constexpr uint8_t kLongestStretch = 8;

} // namespace

Lane* Channel::best_lane() const {
    const auto rank = [](const Lane& lane) {
        return std::tuple(bool(lane.suspect), !lane.route->is_usable(), bool(lane.is_datagram),
                          lane.route->bit, lane.number);
    };
    Lane* best = nullptr;
    for (Lane& lane : lanes_) {
        if (lane.is_ready() && !lane.retiring && (!best || rank(lane) < rank(*best))) best = &lane;
    }
    return best;
}

bool Channel::has_healthy_lane() const {
    for (const Lane& lane : lanes_) {
        if (lane.is_healthy()) return true;
    }
    return false;
}

bool Channel::has_up_lane() const {
    for (const Lane& lane : lanes_) {
        if (lane.up && !lane.is_broken()) return true;
    }
    return false;
}

bool Channel::has_broken_lane() const {
    for (const Lane& lane : lanes_) {
        if (lane.is_broken()) return true;
    }
    return false;
}

bool Channel::has_unsettled_lane() const {
    for (const Lane& lane : lanes_) {
        if (lane.is_broken() && !lane.extras->settled && !lane.extras->stranded.transfers.empty())
            return true;
    }
    return false;
}

bool Channel::awaits_path() noexcept {
    if (!carrier_ || !carrier_->is_up()) return !(dialling_ && dialling_->host_answers);
    return !carrier_->qp->drained() && carrier_->stalled < link_.settings.peer_timeout;
}

// The peer's kernel ends a queue pair, but tells of its death otherwise only to a caller.
void Channel::check_on_peer() noexcept try {
    if (state_ != State::up) return;
    if (parked_) unpark();
    if (for_datagrams_) for_datagrams_->break_off(FI_ECONNRESET, verbs::kPeerGone);
} catch (const std::bad_alloc&) { // the keepalive finds out later
}

// A lane also stalls when the peer's process is stopped, or the network is busy. Only a cut silences probes
// too.
void Channel::watch(Lane& lane, TimePoint now, Duration since_last) {
    if (is_attempt(lane)) return;
    const std::optional<uint64_t> awaited = lane.up ? lane.qp->awaited_after() : 0;
    const bool was_waiting = lane.awaits_answer;
    const bool stalls = awaited && was_waiting && uint32_t(*awaited) == lane.awaited_after;
    lane.awaits_answer = awaited.has_value();
    lane.awaited_after = awaited.value_or(0);
    lane.stalled =
        std::chrono::duration_cast<decltype(lane.stalled)>(stalls ? lane.stalled + since_last : 0s);
    if (!lane.up) {
        if (lane.stalled >= kLongestAccept && state_ == State::up)
            lane.qp->break_off(FI_ECONNRESET, "the handshake was broken off");
        return;
    }
    lane.qp->forget_setup();
    lane.judged = false;
    if (lane.is_datagram) lane.datagrams()->keep_alive(since_last);
    // Where the adapter keeps no timeout, its link cannot tell a cut from a peer that is out of shared
    // buffers.
    const verbs::Timeouts& timeouts = lane.rail().link()->resources().timeouts;
    if (timeouts.final_sweeps > 0 && lane.stalled >= timeouts.least_silence &&
        lane.route->ask(now - lane.stalled, now) == Verdict::silent) {
        return lane.qp->break_off(FI_ETIMEDOUT, kCut);
    }
    if (!host_->has_choice()) return;
    if (awaited && !stalls) lane.qp->probe(); // or its last WR may be unsignalled
    const bool silent =
        lane.stalled >= kStallBeforeProbing && lane.route->ask(now - lane.stalled, now) == Verdict::silent;
    if (silent) lane.route->note_silence();
    // The adapter can take seconds to resend after a repair, so a suspect is cleared only when it moves.
    lane.suspect = silent || lane.rail().is_out() || (lane.suspect && stalls);
}

// A suspect lane may yet come back by the adapter's retries, so it is given up only when there is another.
// Where no PSN can be had, that would fail either side's writes on it. Those wait until the adapter gives up.
void Channel::stop_suspects() {
    const Lane* const best = best_lane();
    if (!best || best->suspect) return;
    for (Lane& lane : lanes_) {
        if (!lane.suspect || !lane.is_up() || lane.judged) continue;
        if (lane.is_datagram || lane.rc()->counts_packets()) {
            lane.qp->break_off(FI_ETIMEDOUT, kCut);
        } else {
            lane.judged =
                lane.rc()->has_write_in_flight() ||
                best->qp->send_notice(bytes_of(Fence{.type = NoticeType::suspect, .lane = lane.number}));
        }
    }
}

// It stood in for a rail that is back or for a queue pair, or both sides dialled its route at once.
bool Channel::is_spare(const Lane& lane) const {
    const bool all_is_well =
        (for_frames_ || for_datagrams_) && carrier_->is_healthy() && carrier_->route->bit == host_->best;
    if (!all_is_well || &lane == carrier_ || lane.retiring || (lane.extras && lane.extras->piece_count > 0))
        return false;
    if (lane.is_datagram != carrier_->is_datagram) return lane.is_datagram;
    for (const Lane& other : lanes_) {
        const bool is_twin = other.route == lane.route && other.is_datagram == lane.is_datagram;
        if (is_twin && other.is_healthy() && other.number < lane.number) return true;
    }
    return !(lane.route->bit & (host_->best | (lane.is_datagram ? 0 : host_->stripes)));
}

// A peer that is short of the processor answers each call, and then falls silent again. So a lane on
// datagrams waits the longer, the more have broken in vain, and its own break counts for as much more.
uint8_t Channel::stretch() const { return std::clamp<uint8_t>(fruitless_breaks_, 1, kLongestStretch); }

void Channel::on_lane_broken(Lane& lane) {
    const Fault why = lane.qp->fault;
    if (is_attempt(lane)) return on_attempt_down(lane);
    if (why.code == EPROTO) return go_down(EPROTO, why.reason);
    if (lane.said_retired && lane.heard_retired) return remove_retired(lane);
    parked_ = false;

    Lane::Extras& extras = lane.more();
    extras.arrivals = lane.qp->arrivals();
    if (lane.rc()) lane.rc()->strand(extras.stranded);
    const Duration silence =
        std::min<Duration>(lane.stalled, lane.rail().link()->resources().timeouts.least_silence);
    lane.qp.reset();
    extras.outbox.clear();
    set_gates();
    update_quota();

    // A stopped process answers no datagram either, so that silence says nothing of the route.
    const bool timed_out = why.code == FI_ETIMEDOUT && !lane.is_datagram;
    lane.cut = timed_out || lane.rail().is_out();
    if (timed_out && !lane.rail().is_out()) lane.route->note_silence();
    host_->plan();
    const bool brought_anything = extras.arrivals.kind != verbs::Arrivals::Kind::none;
    resend_fences();

    const bool was_last = !has_up_lane();
    const bool mattered = &lane == carrier_ || was_last || !extras.stranded.transfers.empty();
    if (!lane.up && !brought_anything && !extras.peer_fence) {
        if (!lane.is_datagram) remove(lane); // there, only its fence tells a slow caller
    } else if (mattered) {
        const bool fell_silent = why.code == FI_ETIMEDOUT && lane.is_datagram;
        fruitless_breaks_ += timed_out && silence >= 1s ? kBreaksPerTimeout : fell_silent ? stretch() : 1;
        if (fruitless_breaks_ >= kMostFruitlessBreaks)
            return go_down(why.code, why.reason,
                           "; each new connection broke before it had carried anything");
    }
    if (was_last) return begin_outage(why, why.code == FI_ETIMEDOUT ? silence : 0s);
    if (wanted_routes()) need_dialling();
}

// No lane is up. `spent` is how long the peer has been out of reach already.
void Channel::begin_outage(const Fault& why, Duration spent) {
    Dialling& dialling = need_dialling();
    if (dialling.outage) return;
    dialling.fault = why;
    dialling.outage.emplace(link_.settings.peer_timeout - spent);
    dialling.start_afresh();
}

// They may have gone by a lane that has ended.
void Channel::resend_fences() {
    for (Lane& lane : lanes_) {
        if (lane.is_broken()) lane.extras->fence_sent = false;
    }
}

void Channel::send_fences() {
    Lane* const via = best_lane();
    for (Lane& lane : lanes_) {
        if (!via || !lane.is_broken() || lane.extras->fence_sent) continue;
        Lane::Extras& extras = *lane.extras;
        const Fence fence{
            NoticeType::fence, extras.peer_fence.has_value(), lane.cut, extras.arrivals.kind, lane.number,
            received,          extras.arrivals.packets};
        extras.fence_sent = via->qp->send_notice(bytes_of(fence));
    }
}

// A fence can come twice, or for a lane that this side has forgotten or never had.
void Channel::on_fence(Lane& via, const Fence& fence) {
    if (fence.lane == via.number || fence.arrivals > verbs::Arrivals::Kind::unknown)
        fail(EPROTO, "the peer sent a malformed fence");
    Lane* lane = lanes_.first();
    while (lane && lane->number != fence.lane) lane = lanes_.after(*lane);
    if (lane && is_attempt(*lane)) remove(*std::exchange(lane, nullptr));

    if (fence.type == NoticeType::suspect) {
        const bool has_write = lane && lane->rc() && lane->rc()->has_write_in_flight();
        if (lane && lane->qp && !has_write) lane->qp->break_off(FI_ETIMEDOUT, kCut);
        return;
    }
    if (fence.type == NoticeType::forget) {
        if (lane && lane->is_broken() && lane->extras->settled) remove(*lane);
        return;
    }
    if (!lane) {
        if (fence.heard) return via.queue(Fence{.type = NoticeType::forget, .lane = fence.lane});
        return via.queue(
            Fence{.type = NoticeType::fence, .heard = true, .lane = fence.lane, .frames = received});
    }
    if (fence.heard && !lane->is_broken()) fail(EPROTO, "the peer answered a fence that was not sent");

    Lane::Extras& extras = lane->more();
    if (!extras.peer_fence) {
        extras.peer_fence = fence;
        extras.fence_sent = false;
        if (fence.cut && lane->route != via.route) lane->route->note_silence();
    }
    if (!lane->is_broken())
        return lane->qp->break_off(FI_ECONNRESET, "the peer has given up this queue pair");
    if (!extras.settled) settle(*lane);
    if (!fence.heard) return;
    via.queue(Fence{.type = NoticeType::forget, .lane = fence.lane});
    remove(*lane);
}

void Channel::settle_broken_lanes() {
    for (Lane& lane : lanes_) {
        if (lane.is_broken() && lane.extras->peer_fence && !lane.extras->settled) settle(lane);
    }
}

// Both ends of the lane have stopped, so nothing that it took can still arrive.
void Channel::settle(Lane& lane) {
    const Fence fence = lane.extras->peer_fence.value_or(Fence{});
    lane.extras->settled = true;
    settle_trailers(lane, fence.frames);
    size_t repeated = striper_.recover(link_, lane, {fence.arrivals, fence.packets});
    const bool carried_frames = &lane == carrier_;
    if (carried_frames) {
        rewind(fence.frames);
        set_carrier(nullptr);
        repeated += to_resend_;
    }
    lane.rail().resends += repeated;
    lane.route->blame();
    host_->plan();
    const uint32_t progress = log_.acked() + transfers_done_;
    if (std::exchange(progress_at_settling_, progress) != progress || log_.unacked() + repeated == 0)
        fruitless_breaks_ = 0;
    if (!carried_frames && repeated == 0) return;
    ++link_.resumes;
    log::warning("resumed the connection to ", lane.route->remote.address.host(), " after a queue pair on ",
                 lane.rail().port.device, " broke; ", repeated, " frames and transfers go again");
}

// A trailer that has arrived proves its write. Any other would be replayed ahead of it, so it must say
// nothing.
void Channel::settle_trailers(Lane& lane, uint32_t frames_at_peer) {
    for (Transfer& transfer : lane.extras->stranded.transfers) {
        if (!transfer.tentative || transfer.trailer != Transfer::Trailer::sent) continue;
        const auto covers = [&](uint32_t count) { return int32_t(count - transfer.trailer_number) >= 0; };
        const bool has_arrived = covers(frames_at_peer) || covers(log_.acked());
        if (!has_arrived) log_.blank_end_of(transfer.trailer_number);
        transfer.trailer = has_arrived ? Transfer::Trailer::arrived : Transfer::Trailer::none;
    }
}

// Each frame that asked for it is confirmed once: by the old lane, here, or by the new lane.
void Channel::rewind(uint32_t frames_at_peer) {
    take_ack(frames_at_peer);
    to_resend_ = log_.unacked();
    unsigned asking = 0;
    log_.for_newest(to_resend_, [&](const ReplayLog::Entry& entry) {
        asking += entry.confirm;
        return true;
    });
    log_.for_newest(to_resend_, [&](ReplayLog::Entry& entry) {
        // The old lane confirmed the oldest of these, which the peer's software then never got.
        if (asking <= unconfirmed_) return false;
        asking -= entry.confirm;
        entry.confirm = 0;
        return true;
    });
    const unsigned arrived_unconfirmed = unconfirmed_ - asking;
    confirmed_ += arrived_unconfirmed;
    unconfirmed_ = asking;
}

void Channel::replay() {
    verbs::LaneConnection& qp = *carrier_->qp;
    to_resend_ = std::min<uint32_t>(to_resend_, log_.unacked()); // the peer may claim what is yet to come
    log_.for_newest(to_resend_, [&](const ReplayLog::Entry& entry) {
        std::byte* room = qp.reserve(entry.size);
        if (!room) return false;
        std::ranges::copy(entry.frame(), room);
        qp.commit({.more = --to_resend_ > 0, .confirm = entry.confirm != 0});
        return true;
    });
}

void Channel::set_carrier(Lane* lane) {
    if (carrier_) --carrier_->rail().carriers;
    if (lane) ++lane->rail().carriers;
    carrier_ = lane;
    moving_ = awaits_synced_ = owes_sync_ = false;
    set_gates();
}

// Two lanes keep no order between them. So frames leave one that works only when the peer's software has all
// that went by it, which the answer to a `sync` behind them shows. Writes that followed the `sync` end first
// too.
void Channel::choose_carrier() {
    Lane* const best = best_lane();
    if (!carrier_) return set_carrier(best);
    const bool is_better = best && best != carrier_ && !best->suspect &&
                           (best->route->bit == host_->best || (carrier_->is_datagram && !best->is_datagram));
    if (!(is_better || carrier_->retiring) || !carrier_->is_up()) {
        moving_ = false;
    } else if (!moving_ && !awaits_synced_ && to_resend_ == 0) {
        moving_ = owes_sync_ = true;
    } else if (is_about_to_move() && unconfirmed_ == 0) {
        if (carrier_->rc() && carrier_->rc()->has_writes()) return carrier_->rc()->flush_transfers();
        if (log_.unacked() > 0) fail(EPROTO, "the peer counts fewer frames than have reached it");
        set_carrier(best);
    }
}

} // namespace ibx::rails
