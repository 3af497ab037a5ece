#include "link/rails/channel.h"

#include "link/rails/rail_choice.h"
#include "link/rails/relaying.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kIdleBeforeSync = 2s;
constexpr Duration kKeysKeptUnused = 10s;
constexpr size_t kMostNoticesQueued = 1 << 14;

template <typename Part>
Part notice_as(Bytes notice) {
    const std::optional<Part> part = read_as<Part>(notice);
    if (!part) fail(EPROTO, "the peer sent a notice of the wrong length");
    return *part;
}

} // namespace

Channel::Channel(Shared& link, const Address& local) : link_(link), local_(local) {
    traits = verbs::traits_on(transport_of(link.rails.front().port) == Transport::iwarp);
    link.alive.push_back(*this);
    ++link.channels;
}

// Sending

bool Channel::send(ShortFrame& frame) noexcept {
    verbs::VerbsConnection* const qp = for_frames_;
    if (!qp || !log_.has_room_for_short() || !qp->takes_at_once(frame)) [[unlikely]]
        return send_slow(frame);
    const size_t size = frame.size;
    qp->send_at_once(frame, [&] { log_.add_short(frame.bytes, size); });
    return true;
}

[[gnu::noinline]] bool Channel::send_slow(ShortFrame& frame) noexcept {
    const bool is_open =
        (for_frames_ || for_datagrams_) && (log_.has_room_for_short() || make_room(frame.size));
    if (!is_open || !(for_frames_ ? for_frames_->send(frame) : for_datagrams_->send(frame))) {
        on_refused();
        return false;
    }
    log_.add_short(frame.bytes, frame.size);
    if (for_datagrams_) note_datagram_frame();
    return true;
}

std::byte* Channel::reserve(size_t size) noexcept {
    if (!for_frames_) [[unlikely]]
        return reserve_slow(size);
    std::byte* room = log_.has_room(size) || make_room(size) ? for_frames_->reserve(size) : nullptr;
    if (!room) blocked_ = true;
    link_.reserved = {room, size};
    return room;
}

[[gnu::noinline]] std::byte* Channel::reserve_slow(size_t size) noexcept {
    std::byte* room =
        for_datagrams_ && (log_.has_room(size) || make_room(size)) ? for_datagrams_->reserve(size) : nullptr;
    if (!room) on_refused();
    link_.reserved = {room, size};
    return room;
}

// The copy is made while the frame is on its way. Its buffer is not reused before the next poll or post.
void Channel::commit(FrameFlags flags) noexcept {
    if (for_frames_) [[likely]] {
        for_frames_->commit(flags);
    } else {
        for_datagrams_->commit(flags);
        note_datagram_frame();
    }
    log_.add(link_.reserved, flags.confirm);
    unconfirmed_ += flags.confirm;
}

void Channel::note_datagram_frame() noexcept {
    if (++datagram_frames_ == kFramesToEarn) [[unlikely]]
        on_busy();
}

void Channel::on_refused() noexcept {
    blocked_ = true;
    if (parked_) schedule();
}

// Credits keep the log within the peer's window. The limit here is for a peer that returns them and
// acknowledges nothing.
[[gnu::noinline]] bool Channel::make_room(size_t size) noexcept {
    log_.acknowledge(acked); // tick() refuses a false count
    log_.free_acked(link_.blocks);
    if (log_.unacked() < 2 * carrier_->qp->peer_window()) return log_.add_block(link_.blocks, size);
    if (!awaits_synced_ && !owes_sync_) {
        owes_sync_ = true;
        schedule();
    }
    return false;
}

void Channel::start(Transfer& transfer) noexcept {
    if (!for_transfers_ || (!transfer.bounced && host_->stripes)) [[unlikely]]
        return start_slow(transfer);
    for_transfers_->start(transfer);
}

[[gnu::noinline]] void Channel::start_slow(Transfer& transfer) noexcept {
    const bool striped = is_striped(transfer);
    if (for_transfers_ && !striped) return for_transfers_->start(transfer);
    if (state_ >= State::failed) return;
    striper_.add(transfer);
    try {
        wants_stripes_ |= striped;
        if (!dialling_ && wanted_routes()) need_dialling();
    } catch (const std::bad_alloc&) { // the next tick dials
    }
    try {
        send_waiting();
    } catch (const std::exception& caught) {
        go_down_for(caught);
    }
    if (striper_.has_finished() || (blocked_ && (for_frames_ || for_datagrams_))) schedule();
}

bool Channel::resumes_writes() noexcept {
    for (const Lane& lane : lanes_) {
        if (lane.rc() && lane.rc()->resumes_writes()) return true;
    }
    return false;
}

bool Channel::drained() noexcept {
    if (state_ != State::up) return true;
    if (striper_.has_waiting() || striper_.has_finished() || has_unsettled_lane()) return false;
    if (for_frames_ && !for_frames_->has_failed()) return for_frames_->drained();
    if (for_datagrams_ && !for_datagrams_->has_failed()) return for_datagrams_->drained();
    log_.acknowledge(acked);
    return log_.unacked() == 0 && !(for_frames_ && for_frames_->has_transfers());
}

void Channel::schedule() noexcept {
    if (!Hook<Scheduled>::linked()) link_.scheduled.push_back(*this);
    link_.poll_all_soon();
    link_.wake_event.signal();
}

void Channel::progress() noexcept {
    using enum LinkEvent::Kind;
    if (state_ == State::down) return;
    if (owes_woken_) link_.events.add(this, woken);
    owes_woken_ = false;
    try {
        if (state_ != State::failed) send_waiting();
    } catch (const std::exception& caught) {
        go_down_for(caught);
    }
    if (confirmed_ > 0) link_.events.add(this, confirmed, std::exchange(confirmed_, 0));
    for (; striper_.has_finished(); ++transfers_done_) {
        if (!link_.events.has_room()) return schedule();
        link_.events.add(this, transferred).transfer = &striper_.take_finished();
    }
    if (state_ == State::failed) {
        state_ = State::down;
        link_.events.add(this, down);
    } else if (blocked_ && (for_frames_ || for_datagrams_)) {
        blocked_ = false;
        link_.events.add(this, writable);
    }
}

void Channel::send_waiting() {
    stop_suspects();
    settle_broken_lanes();
    for (Lane& lane : lanes_) send_notices(lane);
    send_fences();
    choose_carrier();
    if (carrier_ && carrier_->is_ready()) {
        if (to_resend_ > 0) replay();
        // What a broken lane left goes ahead of later transfers.
        // Transfers go by frames on datagrams, unless a queue pair is about to take over.
        const bool is_leaving =
            !carrier_->is_healthy() || (carrier_->is_datagram && moving_) || is_about_to_move();
        if (striper_.has_waiting() && !has_unsettled_lane() && !is_leaving) {
            striper_.pump(link_, {lanes_, *carrier_, host_->stripes,
                                  dialling_ && dialling_->rounds == 0 && wanted_routes()});
            for (Lane& lane : lanes_) send_notices(lane);
        }
        if (owes_sync_ && to_resend_ == 0 && carrier_->qp->send_notice(bytes_of(Sync{NoticeType::sync}))) {
            owes_sync_ = false;
            awaits_synced_ = true;
        }
    }
    for (Lane& lane : lanes_) {
        if (lane.retiring) continue_retiring(lane);
    }
    set_gates();
    try {
        if (parked_ && (blocked_ || striper_.has_waiting())) unpark();
        if (wants_queue_pair_ && !dialling_ && wanted_routes()) need_dialling();
    } catch (const std::bad_alloc&) { // the next tick tries again
    }
}

void Channel::set_gates() {
    const bool open = state_ == State::up && carrier_ && carrier_->is_ready() && to_resend_ == 0 &&
                      !moving_ && !carrier_->retiring;
    const bool direct = open && !carrier_->suspect && carrier_->native_keys && carrier_->rail().native &&
                        !striper_.has_waiting() && !has_unsettled_lane();
    for_frames_ = open ? carrier_->rc() : nullptr;
    for_datagrams_ = open ? carrier_->datagrams() : nullptr;
    traits.has_descriptors = !carrier_ || !carrier_->is_datagram; // so that nothing is registered in vain
    for_transfers_ = direct ? for_frames_ : nullptr;
}

// Notices

void Channel::send_notices(Lane& lane) {
    if (!lane.is_up() || (lane.owes_ports && !send_ports(lane))) return;
    if (lane.owes_synced)
        lane.owes_synced =
            !lane.qp->send_notice(bytes_of(Sync{.type = NoticeType::synced, .frames = received}));
    if (!lane.extras) return;
    std::vector<Notice>& outbox = lane.extras->outbox;
    const auto is_sent = [&](const Notice& notice) { return lane.qp->send_notice(notice); };
    outbox.erase(outbox.begin(), std::ranges::find_if_not(outbox, is_sent));
}

bool Channel::send_ports(Lane& lane) {
    std::vector notice{std::byte(NoticeType::ports)};
    own_ports(lane.rail()).encode(notice);
    lane.owes_ports = !lane.qp->send_notice(notice);
    return !lane.owes_ports;
}

void Channel::take_ack(uint32_t count) {
    if (!log_.acknowledge(count)) fail(EPROTO, "the peer counts more frames than were sent");
}

void Channel::on_notice(Lane& lane, Bytes notice) {
    if (lane.extras && lane.extras->outbox.size() >= kMostNoticesQueued)
        fail(EPROTO, "the peer sent questions and takes no answers");
    switch (notice.empty() ? NoticeType{} : NoticeType(notice[0])) {
        using enum NoticeType;
        case ports:
            if (const std::optional<PortList> list = PortList::decode(notice.subspan(1), local_.family()))
                return learn_ports(lane, *list);
            fail(EPROTO, "the peer sent a malformed list of ports");
        case sync:
            lane.owes_synced = true;
            return;
        case synced:
            if (&lane == carrier_) awaits_synced_ = false;
            return take_ack(notice_as<Sync>(notice).frames);
        case spare:
            if (is_spare(lane)) lane.qp->break_off(FI_ECONNRESET, "neither side needs this queue pair");
            return;
        case fence:
        case forget:
        case suspect:
            return on_fence(lane, notice_as<Fence>(notice));
        case ask_retire:
        case retire:
        case retired:
            return on_retirement_notice(lane, notice_as<Sync>(notice).type);
        case ask_key:
        case key:
            return on_key_notice(lane, notice_as<KeyNotice>(notice));
        case ask_access:
            return on_access_question(lane, notice_as<AccessQuestion>(notice));
        case access:
            return striper_.on_access_answer(link_, notice_as<AccessAnswer>(notice));
        default:
            fail(EPROTO, "the peer sent a notice of an unknown type");
    }
}

void Channel::on_key_notice(Lane& lane, const KeyNotice& notice) {
    if (notice.type == NoticeType::ask_key) {
        const auto [status, key] =
            link_.adapters->translate(Adapters::Side::remote, notice.key, lane.rail().adapter());
        return lane.queue(KeyNotice{NoticeType::key, status, 0, notice.key, notice.serial, key});
    }
    if (notice.status >= KeyStatus::asked) fail(EPROTO, "the peer sent a key with an unknown status");
    if (!lane.extras) return;
    const auto entry = lane.extras->keys.find(name_of(notice));
    if (entry != lane.extras->keys.end()) entry->second = {notice.status, notice.key_on_lane};
}

void Channel::on_access_question(Lane& lane, const AccessQuestion& question) {
    if (question.count > kMaxFragments) fail(EPROTO, "the peer sent a question about too many ranges");
    const Access access = question.writes ? Access::remote_write : Access::remote_read;
    const auto is_granted = [&](const Fragment& range) { return link_.adapters->grants(range, access); };
    lane.queue(
        AccessAnswer{.allowed = std::all_of(question.ranges, question.ranges + question.count, is_granted),
                     .number = question.number});
}

// Events

void Lane::on_event(const LinkEvent& event) noexcept {
    static_cast<Channel&>(qp->stream()).on_lane_event(*this, event);
}

void Channel::on_lane_event(Lane& lane, const LinkEvent& event) noexcept try {
    switch (event.kind) {
        using enum LinkEvent::Kind;
        case transferred:
            ++transfers_done_;
            if (striper_.on_transferred(link_, lane, *event.transfer)) break;
            link_.events.add(this, transferred).transfer = event.transfer;
            if (!lane.retiring && !moving_) return;
            break;
        case confirmed:
            unconfirmed_ -= event.size;
            link_.events.add(this, confirmed, event.size);
            if (!moving_) return;
            break;
        case notice:
            on_notice(lane, {event.frame, event.size});
            break;
        case up:
            on_lane_up(lane);
            break;
        case down:
            on_lane_broken(lane);
            break;
        default:
            break;
    }
    schedule();
} catch (const std::exception& caught) {
    go_down_for(caught);
}

void Channel::tick(TimePoint now, Duration since_last) noexcept try {
    if (host_) link_.hosts.watch(*host_);
    if (state_ == State::calling || state_ >= State::failed) return;
    take_ack(acked);
    log_.free_acked(link_.blocks);
    // Acks ride on the peer's frames and NOOPs, so the last few need asking for.
    const bool idle = std::exchange(sent_at_tick_, log_.sent()) == log_.sent() && log_.unacked() > 0;
    idle_milliseconds_ = idle ? std::min(idle_milliseconds_ + since_last / 1ms, kIdleBeforeSync.count()) : 0;
    owes_sync_ |= idle_milliseconds_ == kIdleBeforeSync.count() && !awaits_synced_;

    datagram_frames_ -= std::min<int64_t>(datagram_frames_, kFramesToEarn * since_last / 1s + 1);
    if (for_frames_) is_quiet(now);
    // The owner keeps it awake because it waits for the peer, whose death only a lane can show.
    if (parked_ && lanes_.empty() && now - quiet_since_ >= link_.settings.peer_timeout / 3) unpark();

    bool in_order = (parked_ || for_frames_ || for_datagrams_) && carrier_ == best_lane();
    for (Lane& lane : lanes_) {
        if (!lane.is_broken()) watch(lane, now, since_last);
        if (lane.is_up() && lane.extras) free_idle_memory(lane, since_last);
        lane.said_spare = lane.is_ready() && is_spare(lane) &&
                          (lane.said_spare || lane.qp->send_notice(bytes_of(Sync{NoticeType::spare})));
        in_order &= lane.is_healthy();
    }
    const bool has_lost_path = dialling_ && dialling_->unhurried && !has_healthy_lane();
    if (has_lost_path) dialling_->start_afresh();
    if (has_lost_path || (!dialling_ && wanted_routes())) need_dialling();
    if (!in_order || owes_sync_ || blocked_ || striper_.has_waiting()) schedule();
} catch (const std::bad_alloc&) { // the next tick tries again
} catch (const Failure& failure) {
    go_down_for(failure);
}

// A key that could not be had is asked for again, as the peer may have room by now.
void Channel::free_idle_memory(Lane& lane, Duration since_last) {
    Lane::Extras& extras = *lane.extras;
    std::erase_if(extras.keys, [](const auto& entry) {
        return entry.second.status == KeyStatus::no_room || entry.second.status == KeyStatus::unknown;
    });
    extras.keys_unused += since_last;
    const bool keeps_keys = !extras.keys.empty() && extras.keys_unused < kKeysKeptUnused;
    if (!keeps_keys && extras.outbox.empty() && extras.pieces.empty() && !extras.peer_fence)
        lane.extras.reset();
}

// Ending

void Channel::go_down_for(const std::exception& caught) noexcept { go_down(code_of(caught), caught.what()); }

void Channel::enter_failed() noexcept {
    state_ = State::failed;
    for (Lane& lane : lanes_) remove(lane);
    Hook<ByTicket>::unlink();
    if (dialling_) link_.look_again(*dialling_, kNever);
    set_gates();
    schedule();
}

void Channel::remove(Lane& lane) noexcept {
    lane.qp.reset(); // first, so that it lets go of the pieces
    Striper::abandon(link_, lane);
    if (&lane == carrier_) set_carrier(nullptr);
    if (is_attempt(lane)) dialling_->attempt = nullptr;
    link_.poll_all_soon();
    delete &lane;
    update_quota();
}

void Channel::close() noexcept {
    const Uncancellable uncancellable;
    owner = nullptr;
    state_ = State::down;
    for (Lane& lane : lanes_) remove(lane);
    set_gates();
    striper_.abandon(link_);
    log_.clear(link_.blocks);
    dialling_.reset();
    host_.reset();
    Hook<Scheduled>::unlink();
    Hook<ByTicket>::unlink();
    link_.closed.move_to_back(*this);
    --link_.channels;
    link_.poll_all_soon();
}

std::string Channel::describe() const {
    const auto describe_lane = [](const Lane& lane) {
        return concat(lane.qp ? lane.qp->describe() : "state=broken", " lane=", uint32_t(lane.number),
                      " rail=", lane.rail().index, " to=", lane.route->remote.address.host(),
                      lane.suspect ? " suspect=1" : "", lane.retiring ? " retiring=1" : "");
    };
    const Lane* const first = carrier_ ? carrier_ : lanes_.first();
    std::string text =
        concat(first ? describe_lane(*first) : concat("state=", parked_ ? "parked" : "no_lane"),
               " kept_frames=", log_.unacked());
    if (dialling_ && dialling_->outage)
        text += concat(" resuming_for=", dialling_->outage->left() / 1ms, "ms_more");
    for (const Lane& lane : lanes_) {
        if (&lane != first) text += concat("\n    further ", describe_lane(lane));
    }
    return text;
}

void Channel::withhold_credits(bool withhold) noexcept {
    withholds_credits_ = withhold;
    for (const Lane& lane : lanes_) {
        if (lane.is_up()) lane.qp->withhold_credits(withhold);
    }
}

void withhold_credits(Connection& connection, bool withhold) noexcept {
    static_cast<Channel&>(connection).withhold_credits(withhold);
}

} // namespace ibx::rails
