#include "link/rails/channel.h"
#include "support/failure.h"

// How a Channel moves between datagrams and queue pairs. It earns a queue pair by being busy, and dials that
// like any better lane. It gives its queue pairs up when it is quiet and another needs the room. It is then
// *parked*, with no lane at all, until it has something to send.
namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

// The gap between these and kFramesToEarn keeps a peer from going back and forth.
constexpr Duration kQuietBesideDatagrams = 2s;
constexpr uint32_t kMostWhileQuiet = 32; // frames and transfers
// With no datagrams, somebody is waiting for the room.
constexpr Duration kQuietAlone = 10ms;

constexpr size_t kLooksPerVictim = 8;
constexpr char kParked[] = "its idle connection was closed";

} // namespace

bool Channel::has_queue_pair(bool retiring_too) const {
    for (const Lane& lane : lanes_) {
        if (lane.rc() && (retiring_too || !lane.retiring)) return true;
    }
    return false;
}

void Channel::update_quota() noexcept {
    const bool holds = has_queue_pair(true);
    if (holds == Hook<Connected>::linked()) return;
    quiet_since_ = now();
    if (holds) {
        link_.quota.add();
        link_.quota.holders.push_back(*this);
    } else {
        link_.quota.remove(quiet_since_);
        Hook<Connected>::unlink();
    }
}

// Nothing while it has to wait for room.
std::optional<verbs::Service> Channel::choose_service(Route& route, TimePoint now) {
    using enum verbs::Service;
    Dialling& dialling = *dialling_;
    if (dialling.service != datagram && (link_.quota.has_room_for(for_datagrams_, now) || has_queue_pair()))
        return connected;
    if (dialling.service != connected && route.rail.open_datagrams()) return datagram;
    dialling.insists |= dialling.service != connected; // as this side has no datagrams
    dialling.service = connected;
    if (link_.quota.has_room() || has_queue_pair()) return connected;
    make_room_in(link_, 1, now);
    dialling.waiting_since = std::min(dialling.waiting_since, now);
    if (!link_.quota.lets_in(dialling.waiting_since, now)) return std::nullopt;
    dialling.waiting_since = kNever;
    return connected;
}

// A refusal of one service is no answer yet: the other is tried on the same route. So is a datagram request
// that nobody listens for, as not every listener can.
bool Channel::tries_other_service(Route& route, verbs::Service asked, const Fault& why,
                                  const verbs::Handshake& answer) {
    using enum verbs::Service;
    Dialling& dialling = *dialling_;
    if (dialling.insists || has_healthy_lane()) return false;
    const bool is_probe = state_ == State::calling && dialling.remote.port() == 0;
    const bool is_unheard = why.code == FI_ECONNREFUSED && answer.absent() && !is_probe;
    const bool cannot_start = why.code == FI_EOPNOTSUPP;
    const bool flips = asked == datagram ? answer.redirects() || is_unheard || cannot_start
                                         : answer.redirects() || why.code == verbs::kNoQueuePair;
    if (!flips) return false;
    // A peer that was not there may have come meanwhile, so it gets one more chance to ask for datagrams.
    dialling.insists = asked == datagram && (!is_unheard || std::exchange(dialling.was_unheard, true));
    dialling.service = asked == datagram ? connected : datagram;
    dialling.tried &= ~route.bit;
    need_dialling();
    return true;
}

bool Channel::redirect(Shared& link, Rail& rail, verbs::VerbsRequest& request,
                       const Channel* channel) noexcept {
    if (request.service() == verbs::Service::datagram) return false;
    // A peer that has datagrams asks for more because it is busy.
    const bool is_busy = channel && channel->for_datagrams_;
    if (link.quota.has_room_for(is_busy, now()) || (channel && channel->has_queue_pair())) return false;
    if (is_busy) link.quota.reserve_for_the_busy(now());
    const bool redirects = !request.event().handshake.preamble().insists && rail.open_datagrams();
    if (is_busy || !redirects) make_room_in(link, 1, now());
    if (redirects) request.put_off(verbs::Handshake::kAskOtherService);
    return redirects;
}

[[gnu::noinline]] void Channel::on_busy() noexcept {
    if (link_.quota.bound() == 0) return;
    wants_queue_pair_ = true;
    schedule();
}

// Giving way

bool Channel::make_room_in(Shared& link, size_t wanted, TimePoint now) noexcept {
    Quota& quota = link.quota;
    size_t victims = quota.excess(wanted);
    for (size_t looks = std::min(quota.held(), victims * kLooksPerVictim); looks > 0 && victims > 0;
         --looks) {
        Channel& channel = quota.holders.front();
        quota.holders.move_to_back(channel);
        victims -= channel.asks_to_retire(now);
    }
    return victims < quota.excess(wanted);
}

bool Channel::is_quiet(TimePoint now) {
    const bool has_datagrams = link_.rails.front().datagrams();
    const uint32_t activity = log_.sent() + received + transfers_done_;
    if (activity - activity_when_quiet_ > (has_datagrams ? kMostWhileQuiet : 0)) {
        activity_when_quiet_ = activity;
        quiet_since_ = now;
    }
    return now - quiet_since_ >= (has_datagrams ? kQuietBesideDatagrams : kQuietAlone);
}

bool Channel::could_retire() const {
    return for_frames_ && !striper_.has_waiting() && !blocked_ && !dialling_ && !expects_end &&
           !for_frames_->has_transfers();
}

// Only the peer knows whether it is reading and writing here, so it decides.
bool Channel::asks_to_retire(TimePoint now) noexcept {
    if (!is_quiet(now) || !could_retire()) return false;
    quiet_since_ = now;
    return for_frames_->send_notice(bytes_of(Sync{NoticeType::ask_retire}));
}

void Channel::on_retirement_notice(Lane& lane, NoticeType type) {
    if (!lane.rc()) fail(EPROTO, "the peer would retire a lane that has no queue pair");
    if (type == NoticeType::retire) {
        lane.retiring = parked_ = true;
    } else if (type == NoticeType::retired) {
        if (!lane.retiring) fail(EPROTO, "the peer has retired a lane unannounced");
        lane.heard_retired = true;
    } else if (std::exchange(transfers_when_asked_, transfers_done_) == transfers_done_ && could_retire()) {
        for (Lane& each : lanes_) each.retiring = each.owes_retire = each.rc() && each.is_up();
        parked_ = true;
    }
    set_gates();
}

// Each side says `retired` once the peer has all its frames, and its transfers have ended. The side that
// called first speaks first, and closes the lane at the answer. So neither has anything to fence.
void Channel::continue_retiring(Lane& lane) {
    if (!lane.is_up()) return;
    if (lane.owes_retire) lane.owes_retire = !lane.qp->send_notice(bytes_of(Sync{NoticeType::retire}));
    if (lane.owes_retire || &lane == carrier_) return;
    if (lane.rc()->has_transfers()) return lane.rc()->flush_transfers();
    const bool speaks_first = next_lane_ % 2 == 0;
    if (!lane.said_retired && (speaks_first || lane.heard_retired))
        lane.said_retired = lane.qp->send_notice(bytes_of(Sync{NoticeType::retired}));
    if (speaks_first && lane.said_retired && lane.heard_retired) remove_retired(lane);
}

void Channel::remove_retired(Lane& lane) {
    remove(lane);
    ++link_.retirements;
    resend_fences();
    if (parked_ && (has_broken_lane() || log_.unacked() > 0)) parked_ = false;
    if (!parked_ && !has_up_lane()) begin_outage({FI_ECONNRESET, kParked}, {});
}

void Channel::unpark() {
    need_dialling();
    if (!has_up_lane()) begin_outage({FI_ECONNRESET, kParked}, {});
    parked_ = false;
}

} // namespace ibx::rails
