#include "link/port_choice.h"
#include "link/rails/channel.h"
#include "link/rails/rail_choice.h"
#include "support/failure.h"
#include "support/threads/cancellation.h"

// How a Channel gets its lanes: the first by the caller's greeting, and all others by its ticket.
namespace ibx::rails {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLookInterval = 50ms;
constexpr Duration kLookIntervalInQueue = 500ms; // there may be 100,000
constexpr Duration kLookIntervalForRoom = 5ms;

constexpr Duration kFirstPatience = 500ms;
constexpr Duration kPatienceOfACall = 1s;
constexpr Duration kLongestPatience = 2s;
constexpr Duration kPatienceWithLiveHost = 8s; // the request may have been lost, or the peer may be stopped
constexpr unsigned kRefusalsOnIwarp = 3;
constexpr size_t kMostLanes = 64;

// Between two rounds. With a lane at hand there is no hurry.
Duration pause_after(unsigned rounds, bool urgent) {
    const Duration pause =
        std::min<Duration>((urgent ? 2ms : 250ms) * (1 << std::min(rounds, 10U)), urgent ? 400ms : 30s);
    return pause / 2 + Duration(random_bits() % pause.count()) / 2;
}

// A plain reject would be taken for the peer's end, and a rail that has failed may soon be back.
void require_working(Rail& rail, verbs::VerbsRequest& request) try {
    rail.open().require_working();
} catch (const std::exception&) {
    request.put_off();
    throw;
}

} // namespace

Address Channel::source_on(const Rail& rail) const {
    const auto has_it = [&](const Rail& any) { return has_address(any.port, local_); };
    const bool is_own = has_it(rail) || (rail.index == 0 && std::ranges::none_of(link_.rails, has_it));
    return is_own ? local_
                  : rail_address(rail.port, local_.family()).value_or(local_).with_port(local_.port());
}

PortList Channel::own_ports(const Rail& in_use) const {
    PortList list;
    for (const Rail& rail : link_.rails) {
        const bool reachable = rail_address(rail.port, local_.family()) && !local_.is_link_local();
        const size_t reserved = rail.index < in_use.index;
        if (&rail == &in_use) {
            list.in_use = list.ports.size();
        } else if (!reachable || list.ports.size() + reserved >= PortList::most(local_.family())) {
            continue;
        }
        list.ports.push_back({source_on(rail), gigabits_of(rail.port), transport_of(rail.port)});
    }
    return list;
}

verbs::Preamble Channel::preamble_on(const Rail& rail) const {
    return {link_.join_port(local_.family()), rail.native};
}

void Channel::file_ticket() {
    link_.by_ticket.add(*this, link_.channels / kTicketsPerBucket,
                        [](const Channel& channel) { return channel.ticket_.id; });
}

Lane& Channel::add_lane(Route& route, LaneNumber number, verbs::Service service, verbs::LaneHandle qp) {
    auto lane = std::make_unique<Lane>(route, number);
    lane->is_datagram = service == verbs::Service::datagram;
    if (lane->is_datagram) static_cast<datagram::DatagramConnection&>(*qp).stretch_patience(stretch());
    return add_lane(std::move(lane), std::move(qp));
}

Lane& Channel::add_lane(std::unique_ptr<Lane> owned, verbs::LaneHandle qp) noexcept {
    Lane& lane = *owned.release();
    lanes_.push_back(lane);
    lane.qp = std::move(qp);
    lane.qp->owner = static_cast<QpOwner*>(&lane);
    lane.qp->serve(*this);
    update_quota();
    link_.poll_all_soon();
    return lane;
}

// Until now the host was known by one address, and by guesses.
void Channel::learn_ports(Lane& via, const PortList& list) {
    if (knows_ports_) return;
    std::shared_ptr<RemoteHost> host = link_.hosts.with_ports(list.ports);
    knows_ports_ = true;
    proven_ports_ = 1 << list.in_use;
    for (Lane& lane : lanes_) {
        const size_t port =
            &lane == &via ? list.in_use : host->port_at(lane.route->remote.address).value_or(0);
        lane.route = &host->route(lane.rail(), port);
    }
    if (dialling_) dialling_->tried = 0;
    host_ = std::move(host);
    link_.service_event.signal(); // a choice of routes shortens the link's ticks
}

// Calling

void Channel::connect(const Address& remote, Bytes greeting) {
    host_ = link_.hosts.to_dial(remote);
    locator_ = remote.locator();
    next_lane_ = 0;
    peer_next_lane_ = 1;
    dialling_ = std::make_unique<Dialling>(*this, link_.dialling_later);
    dialling_->greeting.assign(greeting.begin(), greeting.end());
    dialling_->remote = remote;
    continue_dialling(now());
}

Bytes Channel::greeting() const {
    const bool answered = dialling_ && !dialling_->remote.valid();
    return answered ? Bytes(dialling_->greeting) : Bytes();
}

Dialling& Channel::need_dialling() {
    if (!dialling_) dialling_ = std::make_unique<Dialling>(*this, link_.dialling_later);
    link_.dialling_now.move_to_back(*dialling_);
    link_.service_event.signal();
    return *dialling_;
}

RouteSet Channel::wanted_routes() const {
    if (state_ == State::calling) {
        // Another port of the host may have a stranger at this number, whom only a token can tell from the
        // peer.
        RouteSet routes = 0;
        for (const auto& route : host_->routes()) {
            if (route->port_index == 0 || dialling_->remote.token() != Token::none) routes |= route->bit;
        }
        return routes & host_->possible;
    }
    if (parked_) return 0;
    RouteSet taken = 0;
    for (const Lane& lane : lanes_) {
        if (lane.is_broken() || lane.retiring || is_attempt(lane)) continue;
        if (lane.is_datagram && lane.is_healthy() && (wants_queue_pair_ || for_frames_)) continue;
        if (lane.suspect && lane.route->is_usable()) continue; // a new lane is quicker than its next retry
        // One that is only accepted may never come up.
        if (lane.up || state_ == State::accepting || lane.stalled < kFirstPatience) taken |= lane.route->bit;
    }
    if (!has_healthy_lane()) return host_->possible & ~taken;
    return (host_->best | (wants_stripes_ && !for_datagrams_ ? host_->stripes : 0)) & ~taken;
}

// One refusal may come from an adapter that is being removed, so the host's other ports get their say.
Route* Channel::next_route() const {
    const Dialling& dialling = *dialling_;
    const RouteSet wanted = wanted_routes() & ~dialling.tried;
    Route* best = nullptr;
    for (const auto& route : host_->routes()) {
        if (!(route->bit & wanted) || (dialling.last_round && !route->likely)) continue;
        if (dialling.refusing_port && (route->port_index == dialling.refusing_port || !route->is_usable()))
            continue;
        if (!best || route->doubt() < best->doubt()) best = route.get();
    }
    return best;
}

bool Channel::has_just_accepted() const {
    for (const Lane& lane : lanes_) {
        if (!lane.up && !lane.is_broken() && lane.stalled < kFirstPatience) return true;
    }
    return false;
}

void Channel::continue_dialling(TimePoint now) noexcept try {
    Dialling& dialling = *dialling_;
    if (dialling.outage && expects_end) return go_down(dialling.fault.code, dialling.fault.reason);
    // A look that comes late finds this process slow, and not the peer.
    const Duration lateness = now - std::exchange(dialling.look_due, kNever);
    if (lateness > kLookInterval) dialling.began = std::min(dialling.began + lateness, now);
    // Waiting behind this side's other requests is no sign of trouble.
    if (std::exchange(dialling.was_queued, awaits_turn())) {
        dialling.began = now;
        if (dialling.outage) dialling.outage->pause();
        if (dialling.was_queued) return link_.look_again(dialling, now + kLookIntervalInQueue);
    }
    if (dialling.outage && !dialling.last_round && dialling.outage->expired()) {
        if (dialling.attempt) remove(*dialling.attempt);
        dialling.last_round = true;
        dialling.tried = 0;
        dialling.next_round = {};
    }
    if (dialling.attempt && !keeps_waiting(now)) remove(*dialling.attempt);
    while (state_ < State::failed && !dialling.attempt && now >= dialling.next_round) {
        if (Route* route = next_route()) {
            attempt(*route, now);
        } else if (dialling.last_round && has_just_accepted()) {
            dialling.next_round = now + kLookInterval; // the peer's request gets its chance too
        } else if (state_ == State::calling || dialling.outage || wanted_routes()) {
            end_round(now);
        } else {
            return dialling_.reset();
        }
    }
    if (state_ >= State::failed) return;
    const TimePoint next = dialling.attempt ? now + kLookInterval : dialling.next_round;
    dialling.look_due = std::max(now, dialling.outage ? std::min(next, dialling.outage->next_look()) : next);
    link_.look_again(dialling, dialling.look_due);
} catch (const std::exception& caught) {
    go_down_for(caught);
}

// How long a silent route is waited for. When a large job starts, a call with no other route only adds to the
// flood by asking again soon.
Duration Channel::patience() const {
    if (state_ == State::calling) {
        const Duration long_wait = std::max(link_.settings.connect_timeout / 6, kFirstPatience);
        return std::has_single_bit(wanted_routes()) ? long_wait : std::min(long_wait, kPatienceOfACall);
    }
    if (dialling_->last_round) return kFirstPatience;
    if (has_healthy_lane()) return kLongestPatience;
    return std::min(kFirstPatience * (1 + dialling_->rounds), kLongestPatience);
}

bool Channel::keeps_waiting(TimePoint now) {
    Dialling& dialling = *dialling_;
    Route& route = *dialling.attempt->route;
    const bool calling = state_ == State::calling;
    if (dialling.attempt->qp->has_failed() || dialling.is_accepted()) return true; // its event is due
    if (route.rail.is_out() || !(wanted_routes() & route.bit)) return false;
    if (dialling.attempt->qp->awaits_turn_or_route()) dialling.began = now;
    const Duration waited = now - dialling.began;
    const Duration limit = patience();
    if (waited < limit / 2) return true;

    if (dialling.left_to_caller) return true;
    dialling.host_answers = route.ask(dialling.began, now) == Verdict::alive;
    if (dialling.host_answers) {
        dialling.left_to_caller = calling && std::has_single_bit(wanted_routes());
        // Its kernel would have refused the request if the process were gone.
        dialling.restart_outage(link_.settings.peer_timeout);
        for (const Lane& lane : lanes_) lane.route->blame();
        return calling || waited < kPatienceWithLiveHost;
    }
    if (waited < limit) return true;
    route.note_silence();
    host_->plan();
    if (!dialling.fault.code) dialling.fault.set(FI_ETIMEDOUT, verbs::kNoAnswer);
    return false;
}

void Channel::attempt(Route& route, TimePoint now) try {
    const Uncancellable uncancellable;
    Dialling& dialling = *dialling_;
    const RouteSet tried_before = std::exchange(dialling.tried, dialling.tried | route.bit);
    dialling.began = now;
    dialling.left_to_caller = false;
    Rail& rail = route.rail;
    verbs::VerbsLink& link = rail.open();
    if (rail.is_out()) fail(FI_EHOSTUNREACH, domain_name(rail.port), " does not work: ", rail.outage());
    // With datagrams to go on with, a busy channel only asks for room, and tries again in the next round.
    const bool would_only_gain = for_datagrams_ && carrier_->is_healthy() && carrier_->route == &route;
    if (would_only_gain && !link_.quota.has_room()) {
        link_.quota.reserve_for_the_busy(now);
        if (make_room_in(link_, 1, now)) dialling.rounds = 0;
        return;
    }
    const std::optional<verbs::Service> service = choose_service(route, now);
    if (!service) {
        dialling.tried = tried_before;
        dialling.next_round = now + kLookIntervalForRoom;
        return;
    }

    const Address source = source_on(rail);
    verbs::Preamble preamble = preamble_on(rail);
    preamble.insists = dialling.insists;
    const auto connect = [&](const Address& from, const Address& to, Bytes greeting) -> verbs::LaneHandle {
        if (service == verbs::Service::connected) return link.connect(from, to, greeting, preamble);
        return rail.datagrams()->connect(from, to, greeting, preamble);
    };
    verbs::LaneHandle qp;
    if (state_ == State::calling) {
        const Address remote =
            route.port_index == 0 ? dialling.remote : route.remote.address.with_port(dialling.remote.port());
        qp = connect(source, remote, dialling.greeting);
    } else {
        dialling.join = {.call_port = state_ == State::accepting ? call_port_ : uint16_t{0},
                         .lane = LaneNumber(next_lane_ += 2),
                         .id = ticket_.id};
        dialling.join.proof = dialling.join.prove(ticket_, source, route.remote.address, false);
        qp = connect(source.with_port(0), route.remote.address.with_port(join_port_).with_locator(locator_),
                     bytes_of(dialling.join));
    }
    dialling.attempt = &add_lane(route, dialling.join.lane, *service, std::move(qp));
} catch (const std::exception& caught) {
    Fault why;
    why.set(code_of(caught), caught.what());
    on_attempt_failed(route, why, nullptr);
}

void Channel::on_attempt_down(Lane& lane) {
    Fault why = lane.qp->fault;
    const verbs::Handshake answer = lane.qp->peer_handshake();
    const verbs::Service asked = lane.is_datagram ? verbs::Service::datagram : verbs::Service::connected;
    Route& route = *lane.route;
    remove(lane);
    if (why.code == verbs::kNoQueuePair) link_.quota.on_refusal(route.rail, now());
    if (tries_other_service(route, asked, why, answer)) return;
    if (why.code != verbs::kNoQueuePair) return on_attempt_failed(route, why, &answer);
    why.code = FI_EAGAIN;
    on_attempt_failed(route, why, nullptr);
    if (state_ < State::failed) need_dialling();
}

// `answer` is null if the attempt never left this process.
void Channel::on_attempt_failed(Route& route, const Fault& why, const verbs::Handshake* answer) {
    Dialling& dialling = *dialling_;
    dialling.choose_service_afresh();
    const bool unanswered = answer && (why.code == FI_ETIMEDOUT || why.code == FI_EHOSTUNREACH);
    if (unanswered && !route.rail.is_out()) route.note_silence();
    if (answer && (why.code == FI_ECONNREFUSED || why.code == FI_EAGAIN)) route.note_answer();
    host_->plan();
    const Bytes greeting = answer && why.code == FI_ECONNREFUSED ? answer->greeting() : Bytes();

    if (state_ == State::calling) {
        by_guess = route.port_index != 0;
        // A queue pair or an adapter that has failed is worth another try, like a route that is missing.
        const int code = why.code == FI_EIO || why.code == FI_ENODEV ? FI_EHOSTUNREACH : why.code;
        const bool path_failed = code == FI_ETIMEDOUT || code == FI_EHOSTUNREACH;
        if (!greeting.empty() || !(path_failed || by_guess)) {
            dialling.keep_answer(greeting);
            return go_down(why.code, why.reason);
        }
        if (!dialling.fault.code && !by_guess) dialling.fault.set(code, why.reason);
    } else if (why.code == FI_EAGAIN && dialling.outage) {
        // Only a listener that is there has a full backlog.
        dialling.restart_outage(link_.settings.peer_timeout);
    } else if (why.code == FI_ECONNREFUSED && (proven_ports_ >> route.port_index & 1) &&
               !(answer->well_formed() && greeting.empty())) {
        // On iWARP a handshake that breaks off, and a full backlog, look like a port where nobody listens.
        const bool is_vague = answer->absent() && route.remote.transport == Transport::iwarp;
        if (is_vague && ++dialling.vague_refusals < kRefusalsOnIwarp) {
            dialling.tried &= ~route.bit;
            return void(need_dialling());
        }
        if (dialling.refusing_port) dialling.tried = ~RouteSet{0};
        dialling.refusing_port = route.port_index;
        dialling.peer_runs |= !greeting.empty();
    }
    if (answer) need_dialling();
}

void Channel::end_round(TimePoint now) {
    Dialling& dialling = *dialling_;
    const Fault& first = dialling.fault;
    if (state_ == State::calling) {
        by_guess = false;
        if (first.code) return go_down(first.code, first.reason);
        return go_down(FI_EHOSTUNREACH, "no rail reaches the peer's address");
    }
    const bool refused = std::exchange(dialling.refusing_port, std::nullopt).has_value();
    if (refused && dialling.outage && dialling.peer_runs && first.code == FI_ETIMEDOUT)
        return go_down(FI_ETIMEDOUT, "it gave up or closed the connection while no rail reached it");
    if (refused && dialling.outage) return go_down(FI_ECONNRESET, verbs::kPeerGone);
    if (dialling.last_round)
        return go_down(FI_ETIMEDOUT, "no rail has reached it within FI_IBX_PEER_TIMEOUT, since ",
                       first.reason);
    for (const Lane& lane : lanes_) {
        if (!refused || !lane.is_up()) continue;
        if (lane.suspect || lane.stalled > 0s) lane.qp->break_off(FI_ECONNRESET, verbs::kPeerGone);
        lane.qp->probe(); // so that one which is dead and idle stalls too
    }
    dialling.unhurried = has_healthy_lane();
    dialling.tried = dialling.vague_refusals = 0;
    dialling.next_round = now + pause_after(dialling.rounds++, !dialling.unhurried);
    wants_stripes_ = wants_queue_pair_ = false; // until the next large transfer, or the next burst
}

// False if the answer does not come from the peer.
bool Channel::read_welcome(Lane& lane) {
    Dialling& dialling = *dialling_;
    const verbs::Preamble preamble = lane.qp->peer_handshake().preamble();
    const Bytes greeting = lane.qp->greeting();
    lane.native_keys = preamble.native_keys;
    lane.owes_ports = link_.rails.size() > 1;
    if (state_ != State::calling)
        return read_as<uint64_t>(greeting) ==
               dialling.join.prove(ticket_, source_on(lane.rail()), lane.route->remote.address, true);

    local_ = lane.qp->local_address();
    const size_t split = std::min(preamble.trailer.size(), sizeof(Ticket));
    const std::optional<Ticket> ticket = read_as<Ticket>(preamble.trailer.first(split));
    const std::optional<PortList> list = PortList::decode(preamble.trailer.subspan(split), local_.family());
    if (!ticket || !(list || lane.is_datagram)) fail(EPROTO, verbs::kOtherVersion);
    const bool failed_over = lane.route != host_->routes().front().get();
    if (list) learn_ports(lane, *list);
    if (Route& first = *host_->routes().front();
        failed_over && &first != lane.route && !first.rail.is_out()) {
        first.note_silence();
        first.blame();
    }
    dialling.keep_answer(greeting);
    ticket_ = *ticket;
    join_port_ = preamble.join_port;
    file_ticket();
    return true;
}

void Channel::on_lane_up(Lane& lane) {
    if (is_attempt(lane)) {
        if (!read_welcome(lane)) {
            Route& route = *lane.route;
            remove(lane); // before it can bring a frame
            const verbs::Handshake stranger;
            return on_attempt_failed(route, {FI_ECONNREFUSED}, &stranger);
        }
        dialling_->attempt = nullptr;
    }
    lane.up = true;
    parked_ = false;
    if (!lane.is_datagram) wants_queue_pair_ = false;
    quiet_since_ = now();
    proven_ports_ |= 1 << lane.route->port_index;
    lane.stalled = {};
    lane.awaits_answer = false;
    lane.qp->withhold_credits(withholds_credits_);
    lane.route->note_answer();
    host_->plan();
    if (dialling_) {
        Dialling& dialling = need_dialling(); // which ends it, if no more is wanted
        dialling.outage.reset();
        dialling.refusing_port.reset();
        dialling.last_round = false;
        dialling.start_afresh();
    }
    if (std::exchange(state_, State::up) != State::up) link_.events.add(this, LinkEvent::Kind::up);
}

// Answering

void Channel::accept(verbs::VerbsRequest& request, Rail& rail, Bytes greeting) {
    state_ = State::accepting;
    next_lane_ = 1;
    peer_next_lane_ = 2;
    ticket_ = {random_bits(), {random_bits(), random_bits()}};
    proven_ports_ = 1;
    host_ = link_.hosts.of_caller(request.remote_address(), rail);
    join_port_ = request.event().handshake.preamble().join_port;
    locator_ = request.remote_address().locator();
    call_port_ = request.remote_address().port();

    require_working(rail, request);
    std::vector trailer(bytes_of(ticket_).begin(), bytes_of(ticket_).end());
    // The answer to a datagram request has no room for the ports, which follow in a notice in any case.
    if (request.service() == verbs::Service::connected) own_ports(rail).encode(trailer);
    verbs::Preamble preamble = preamble_on(rail);
    preamble.trailer = trailer;
    accept_lane(host_->route(rail, 0), LaneNumber{0}, request, greeting, preamble);
    file_ticket();
}

// Throws FI_EAGAIN if it has told the caller to ask for the other service.
void Channel::accept_lane(Route& route, LaneNumber number, verbs::VerbsRequest& request, Bytes greeting,
                          const verbs::Preamble& preamble) try {
    Rail& rail = route.rail;
    verbs::LaneHandle qp;
    if (request.service() == verbs::Service::connected) {
        qp = rail.open().accept(request, greeting, preamble);
    } else if (datagram::DatagramLink* const datagrams = rail.open_datagrams()) {
        qp = datagrams->accept(request, greeting, preamble);
    } else {
        request.put_off(verbs::Handshake::kAskOtherService);
        fail(FI_EAGAIN, rail.port.device, " takes no datagrams, so the peer will ask again for a queue pair");
    }
    Lane& lane = add_lane(route, number, request.service(), std::move(qp));
    lane.native_keys = request.event().handshake.preamble().native_keys;
    lane.owes_ports = true;
} catch (const Failure& failure) {
    if (failure.code() != verbs::kNoQueuePair) throw;
    link_.quota.on_refusal(route.rail, now());
    make_room_in(link_, 1, now());
    fail(FI_EAGAIN, failure.what(), "; the peer will ask again");
}

bool Channel::is_calling_from(uint16_t port) const {
    return state_ == State::calling && dialling_->attempt &&
           dialling_->attempt->qp->local_address().port() == port;
}

// A request that is not accepted is rejected as "not now". Of two that cross, one that has been accepted
// wins, as the peer has given the other up. Else that of the side which called first does, unless it is so
// old that it has probably been lost.
void Channel::accept_join(const Join& join, verbs::VerbsRequest& request, Rail& rail) {
    const auto number = uint32_t(join.lane);
    if (number < peer_next_lane_ || lanes_.size() >= kMostLanes || redirect(link_, rail, request, this))
        return;
    Route& route = host_->route(rail, host_->port_at(request.remote_address()).value_or(0));
    if (dialling_ && dialling_->attempt && dialling_->attempt->route == &route) {
        if (dialling_->is_accepted() || (next_lane_ % 2 == 0 && now() < dialling_->began + kFirstPatience))
            return;
        remove(*dialling_->attempt);
    }
    for (Lane& lane : lanes_) { // the peer has given these up, or it would not ask for the like again
        const bool is_alike = lane.is_datagram && request.service() == verbs::Service::datagram;
        if (is_alike && lane.route == &route && !lane.up && !lane.extras) remove(lane);
    }
    peer_next_lane_ = number + 2;
    locator_ = request.remote_address().locator(); // which is new if the peer's adapter has been reset
    const uint64_t proof = join.prove(ticket_, request.remote_address(), request.local_address(), true);
    accept_lane(route, join.lane, request, bytes_of(proof), preamble_on(rail));
}

} // namespace ibx::rails
