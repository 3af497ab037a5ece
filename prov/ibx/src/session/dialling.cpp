#include "session/dialling.h"

#include <algorithm>

#include "protocol/cancel.h"
#include "session/disconnect.h"
#include "session/loss.h"
#include "session/outbox.h"
#include "session/peer_table.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/net/interfaces.h"
#include "support/threads/cancellation.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstBackoff = 1ms;
constexpr Duration kLongestBackoff = 500ms;

constexpr char kUnauthorized[] =
    "it is not the endpoint that this name came from, or has another authorization key; use the name exactly "
    "as "
    "fi_getname wrote it, and the same key or FI_IBX_JOB_KEY on both sides";

Duration connect_timeout(const Peer& peer) { return peer.endpoint.engine.settings.connect_timeout; }

void start_clock(Peer& peer) {
    peer.patience = Countdown(connect_timeout(peer));
    peer.backoff = kFirstBackoff;
}

void look_again(Peer& peer, TimePoint due = kNever) {
    peer.endpoint.engine.set_timer(
        peer, std::min({due, peer.patience.next_look(), now() + connect_timeout(peer) / 8}));
}

void attach(Peer& peer, ConnectionHandle connection, PeerState state, uint64_t request) {
    peer.connection = std::move(connection);
    peer.connection->owner = &peer;
    peer.state = state;
    peer.session.id = request;
    peer.next_step = now() + std::min<Duration>(connect_timeout(peer) / 8, 1s);
    look_again(peer);
}

void remember(Peer& peer, const Hello& hello) {
    if (std::exchange(peer.incarnation, hello.incarnation) != hello.incarnation) {
        if (peer.tally.broke && peer.tally.received > 0) {
            log::error(peer.name,
                       " is a new endpoint; the last one there ended with no goodbye, so messages that it "
                       "had not delivered are lost; see its output");
        }
        forget_tally(peer);
    }
    peer.serial = hello.serial;
    peer.session.one_sided = hello.one_sided;
}

void say_who_is_awaited(Peer& peer, const char* why) {
    if (std::exchange(peer.said_to_be_late, true)) return;
    log::error("still waiting for ", peer.name, " after FI_IBX_CONNECT_TIMEOUT: ", why);
}

// With no adapter, retrying helps only if the address could be on this host.
bool is_on_this_host(const Peer& peer) {
    if (means_here(peer.name)) return true;
    const std::vector<Address>& own = peer.endpoint.engine.port.addresses;
    return peer.name.same_host(peer.endpoint.name) ||
           std::any_of(own.begin(), own.end(),
                       [&](const Address& address) { return address.same_host(peer.name); }) ||
           (!peer.name.is_loopback() && is_on_an_interface(peer.name));
}

bool is_worth_retrying(const Peer& peer, int error) {
    const Endpoint& endpoint = peer.endpoint;
    if (error == FI_ECONNREFUSED || error == FI_ECONNRESET) {
        // A closing endpoint waits for a peer that may yet come, but not for one that has left.
        return !endpoint.connected_type && !(endpoint.closing && peer.ever_connected);
    }
    // A route may yet appear, but never to another host's loopback address.
    if (error == FI_EHOSTUNREACH) return !peer.name.is_loopback() || means_here(peer.name);
    return error == FI_EAGAIN || error == FI_ETIMEDOUT;
}

bool is_awaited(const Peer& peer) {
    return std::any_of(std::begin(peer.endpoint.inboxes), std::end(peer.endpoint.inboxes),
                       [&](Inbox& inbox) { return inbox.posted.oldest_from(peer) != nullptr; });
}

// A peer that has never been reached may only be late, so the receives that are directed at it go on waiting.
void run_out_of_time(Peer& peer, int error, std::string_view cause) noexcept {
    if (peer.ever_connected || peer.endpoint.connected_type) return lose(peer, error, cause);
    if (!peer.requests.empty()) return lose_requests(peer, error, cause);
    if (is_awaited(peer))
        say_who_is_awaited(peer, "a receive is directed at it, and it has not been reached yet");
    hang_up(peer);
}

void back_off(Peer& peer) {
    peer.connection.reset();
    peer.close_probes();
    peer.session = {};
    peer.state = PeerState::backing_off;
    // Jitter keeps a crowd from coming back all at once.
    peer.next_step = now() + peer.backoff / 2 + Duration(random_bits() % peer.backoff.count());
    peer.backoff = std::min(2 * peer.backoff, kLongestBackoff);
    look_again(peer, peer.next_step);
}

// The path failed under the last connection and has not come straight back, so the application should hear
// now.
void report_doubt_about_path(Peer& peer, int error) {
    if (!peer.tally.was_reset) report_doubt(peer, error);
}

void attempt_failed(Peer& peer, int error, std::string_view cause) noexcept {
    if (error == FI_ECONNREFUSED || error == FI_EACCES) {
        const bool only_to_compare = peer.tally.comparing && peer.requests.empty();
        presume_dead(peer);
        if (only_to_compare) return hang_up(peer);
    }
    if (error != FI_EAGAIN) report_doubt_about_path(peer, error);
    if (!is_worth_retrying(peer, error)) return lose(peer, error, cause);
    if (peer.patience.expired())
        return run_out_of_time(peer, error == FI_EAGAIN ? FI_ETIMEDOUT : error, cause);
    ++peer.endpoint.counts.connect_retries;
    back_off(peer);
}

// Two sides that keep failing to accept each other must still run out of time.
void accepting_failed(Peer& peer, std::string_view cause) noexcept {
    peer.patience =
        Countdown(peer.patience_before_accepting - (connect_timeout(peer) - peer.patience.left()));
    attempt_failed(peer, FI_EAGAIN, cause);
}

Credentials credentials_on(LinkKind link, Credentials credentials) {
    if (vouches_for_user(link)) credentials.token = Token::none;
    return credentials;
}

void attempt(Peer& peer, uint64_t challenge = 0) noexcept try {
    const Uncancellable uncancellable;
    Endpoint& endpoint = peer.endpoint;
    const bool to_self = !endpoint.connected_type && peer.name == endpoint.name;
    const Address remote = peer.name.with_scope_of(endpoint.name);
    // FI_EP_MSG connects from the port that it was given; that of FI_EP_RDM is taken by its listener.
    const Address local = endpoint.connected_type ? endpoint.name : endpoint.name.with_port(0);
    const Hello hello = own_hello(endpoint, to_self ? Hello::Kind::welcome : Hello::Kind::request);
    peer.credentials = {endpoint.gate.key(), endpoint.connected_type ? Token::none : peer.name.token(),
                        hello.id(), challenge};
    const auto greeting = [&](LinkKind link) { return hello.encode(credentials_on(link, peer.credentials)); };
    if (ConnectionHandle connection = endpoint.engine.connect(local, remote, to_self, greeting)) {
        attach(peer, std::move(connection), PeerState::dialling, hello.id());
    } else if (is_on_this_host(peer)) {
        attempt_failed(peer, FI_ECONNREFUSED,
                       "nothing listens there; check that the peer is running as the same user");
    } else {
        lose(peer, FI_EHOSTUNREACH,
             "it is on another host or in another network namespace, and this process uses no RDMA adapter; "
             "run ibx_info --check");
    }
} catch (const std::exception& caught) {
    attempt_failed(peer, code_of(caught), caught.what());
}

ConnectionHandle send_ping(Peer& peer, uint16_t port) noexcept try {
    const Endpoint& endpoint = peer.endpoint;
    const auto greeting = [](LinkKind) { return std::vector(std::begin(kPing), std::end(kPing)); };
    ConnectionHandle connection = endpoint.engine.connect(
        endpoint.name.with_port(0), peer.name.with_scope_of(endpoint.name).with_port(port), false, greeting);
    if (connection) connection->owner = &peer;
    return connection;
} catch (const std::exception& caught) {
    log::info("cannot probe ", peer.name, ": ", caught.what());
    return nullptr;
}

bool is_half_out_of_time(const Peer& peer) { return peer.patience.left() <= connect_timeout(peer) / 2; }

// Each sign is good for half of the timeout, so by the second a whole one has passed.
void on_sign_of_life(Peer& peer) {
    if (std::exchange(peer.showed_life, true)) say_who_is_awaited(peer, "it is alive, and may be stopped");
    peer.patience = Countdown(connect_timeout(peer));
}

// Says whether the connection was one of the peer's probes, whose first event is all that is wanted of them.
bool end_probe(Peer& peer, const Connection& connection) {
    if (&connection == peer.ping.get()) {
        peer.ping.reset();
        return true;
    }
    if (&connection != peer.probe.get()) return false;
    const bool refused = connection.fault.code == FI_ECONNREFUSED;
    peer.probe.reset();
    if (refused) on_sign_of_life(peer);
    return true;
}

// A kernel refuses at once what nobody listens for. So if the peer's host refuses port 0 while the request
// stays open, the peer is there. On this host, the open request alone proves it.
void look_for_life(Peer& peer) {
    if (vouches_for_user(peer.connection->traits.kind)) return on_sign_of_life(peer);
    if (!peer.probe) peer.probe = send_ping(peer, 0);
}

// A handshake is under way.
void keep_waiting(Peer& peer, TimePoint now) {
    // A server's application may leave a request unanswered, and that must time out. A ping that has been out
    // since the last look tells a stopped server from such a one.
    const bool rdm = !peer.endpoint.connected_type;
    const bool silent = now >= peer.next_step;
    if (silent && (rdm || peer.ping) && is_half_out_of_time(peer)) look_for_life(peer);
    if (peer.patience.expired()) {
        return run_out_of_time(
            peer, FI_ETIMEDOUT,
            "no answer within FI_IBX_CONNECT_TIMEOUT; check the address, the peer and the network");
    }
    if (silent) report_doubt_about_path(peer, FI_ETIMEDOUT);
    if (silent && peer.state == PeerState::dialling && !rdm && !peer.ping)
        peer.ping = send_ping(peer, peer.name.port());
    look_again(peer);
}

void check_proof(const Peer& peer, const Hello& answer) {
    const Connection& connection = *peer.connection;
    if (answer.verify(connection.greeting(), credentials_on(connection.traits.kind, peer.credentials)))
        return;
    fail(FI_EACCES, kUnauthorized);
}

void attempt_again(Peer& peer, uint64_t challenge) {
    peer.connection.reset();
    peer.close_probes();
    attempt(peer, challenge);
}

// A public endpoint has the port of the one that the name came from. Anybody can open one when a peer dies,
// so it does not take the peer's place. The exception is a first contact on this host that FI_IBX_LINK keeps
// off shared memory, where no token would have been asked for.
void on_other_endpoint(Peer& peer) {
    const Endpoint& endpoint = peer.endpoint;
    const bool kept_off_shm =
        endpoint.engine.settings.link != LinkChoice::automatic && peer.name.same_host(endpoint.name);
    if (!kept_off_shm || peer.ever_connected || peer.name.token() == Token::none)
        return attempt_failed(peer, FI_EACCES, kUnauthorized);
    if (peer.requests.empty()) return attempt_failed(peer, FI_ECONNREFUSED, kUnauthorized);
    set_token(peer, Token::none);
    attempt_again(peer, 0);
}

void on_rejected(Peer& peer, const Hello& answer) {
    using enum Hello::Kind;
    Endpoint& endpoint = peer.endpoint;
    if (answer.connected_endpoint != endpoint.connected_type)
        return lose(peer, FI_ECONNREFUSED, kOtherEndpointType);
    if (answer.kind == challenge && answer.challenge && !peer.credentials.challenge)
        return attempt_again(peer, answer.challenge);

    if (answer.kind == no_token) return on_other_endpoint(peer);
    if (answer.kind == unauthorized || answer.kind == challenge)
        return attempt_failed(peer, FI_EACCES, kUnauthorized);
    if (endpoint.connected_type || (answer.kind != crossing && answer.kind != duplicate)) {
        return lose(peer, FI_ECONNREFUSED, "it rejected the connection", answer.data);
    }
    check_proof(peer, answer);
    Peer* twin = find_peer(endpoint, answer.name);
    if (!twin && answer.name == endpoint.name) twin = &add_peer(endpoint, endpoint.name);
    if (!twin || twin == &peer)
        return attempt_failed(peer, FI_EAGAIN, "it keeps an earlier connection to this endpoint");
    merge(peer, *twin);
    if (twin->state == PeerState::idle) dial(*twin);
}

void on_attempt_down(Peer& peer, const Fault& fault) {
    const Bytes answer = peer.connection->greeting();
    if (fault.code == FI_ECONNREFUSED && !answer.empty()) return on_rejected(peer, Hello::decode(answer));
    // A full backlog is that of a listener which is there.
    if (fault.code == FI_EAGAIN && is_half_out_of_time(peer)) on_sign_of_life(peer);
    attempt_failed(peer, fault.code, fault.reason);
}

Peer& only_peer(Endpoint& endpoint, const Address& name, Bytes data) {
    data = data.first(std::min(data.size(), connection_data_limit(endpoint.gate.key())));
    endpoint.connection_data.assign(data.begin(), data.end());
    endpoint.routes.reserve(1);
    return add_peer(endpoint, name);
}

} // namespace

Hello own_hello(Endpoint& endpoint, Hello::Kind kind) {
    const bool counts_rma = endpoint.counters.remote_write || endpoint.counters.remote_read;
    Hello hello;
    hello.kind = kind;
    hello.connected_endpoint = endpoint.connected_type;
    hello.one_sided = endpoint.engine.regions.mode().one_sided && !counts_rma;
    hello.incarnation = endpoint.incarnation;
    hello.serial = ++endpoint.hellos_sent;
    hello.name = endpoint.name;
    hello.data = endpoint.connection_data;
    return hello;
}

void dial(Peer& peer) noexcept {
    start_clock(peer);
    attempt(peer);
}

void dial_soon(Peer& peer) noexcept {
    start_clock(peer);
    back_off(peer);
}

void dial_for_request(Peer& peer) noexcept {
    if (peer.state == PeerState::idle) return dial(peer);
    start_clock(peer);
    if (peer.state == PeerState::backing_off) attempt(peer);
}

void connect_endpoint(Endpoint& endpoint, const Address& remote, Bytes data) {
    dial(only_peer(endpoint, remote, data));
}

void accept_request(Endpoint& endpoint, Caller caller, Bytes data) {
    if (caller.credentials.key != endpoint.gate.key()) {
        fail(FI_EACCES,
             "the endpoint's authorization key is not that of the passive endpoint; give both the same");
    }
    Peer& peer = only_peer(endpoint, caller.request->remote_address(), data);
    accept_caller(peer, std::move(caller));
}

void accept_caller(Peer& peer, Caller caller) try {
    Endpoint& endpoint = peer.endpoint;
    const bool clock_runs = peer.state == PeerState::dialling || peer.state == PeerState::backing_off;
    hang_up(peer);
    // The caller sends as soon as it is accepted, so its handshake gets the whole timeout.
    peer.patience_before_accepting = clock_runs ? peer.patience.left() : connect_timeout(peer);
    peer.patience = Countdown(connect_timeout(peer));
    if (!clock_runs) peer.backoff = kFirstBackoff;
    const std::vector<std::byte> greeting =
        own_hello(endpoint, Hello::Kind::welcome).encode(caller.credentials);
    attach(peer, endpoint.engine.accept(std::move(caller.request), greeting), PeerState::accepting,
           caller.hello.id());
    remember(peer, caller.hello);
} catch (...) {
    if (!peer.requests.empty()) accepting_failed(peer, "its request could not be accepted");
    throw;
}

void on_up(Peer& peer, const Connection& connection) {
    if (end_probe(peer, connection)) return;
    Endpoint& endpoint = peer.endpoint;
    const Settings& settings = endpoint.engine.settings;
    const ConnectionTraits& link = connection.traits;
    Session& session = peer.session;
    Hello answer;
    if (peer.state == PeerState::dialling) {
        answer = Hello::decode(connection.greeting());
        check_proof(peer, answer);
        if (answer.kind != Hello::Kind::welcome) violation("a connection was accepted with no welcome");
        remember(peer, answer);
        if (!endpoint.connected_type) learn_own_name(peer, answer.name);
        session.owes_introduction = !endpoint.connected_type && link.kind != LinkKind::self;
    }
    if (endpoint.connected_type) {
        endpoint.name = connection.local_address();
        endpoint.events->push(
            {.type = FI_CONNECTED, .subject = endpoint.handle, .data = std::move(answer.data)});
        endpoint.routes.assign(1, &peer);
    }
    session.one_sided &= link.checks_keys && endpoint.ordering != Ordering::after_sends;
    session.eager_limit = std::max(settings.eager_limit.value_or(link.eager_limit), kInjectSize);
    session.direct_limit = settings.rendezvous == RendezvousMode::copy
                               ? SIZE_MAX
                               : std::max<size_t>(settings.direct_limit.value_or(link.direct_limit), 1);
    peer.close_probes();
    peer.state = PeerState::connected;
    peer.ever_connected = true;
    peer.left = peer.showed_life = peer.said_to_be_late = false;
    resume_tally(peer);
    ++endpoint.counts.connections;
    endpoint.engine.set_timer(peer, kNever);
    endpoint.engine.flush_soon(peer);
}

void on_down(Peer& peer, const Connection& connection) {
    if (end_probe(peer, connection)) return;
    const Fault fault = connection.fault;
    const Session& session = peer.session;
    const bool rdm = !peer.endpoint.connected_type;
    if (peer.state == PeerState::dialling) return on_attempt_down(peer, fault);
    if (peer.state == PeerState::accepting && rdm && fault.code != EPROTO) {
        if (!peer.requests.empty()) return accepting_failed(peer, fault.reason);
        hang_up(peer);
    } else if (session.peer_is_closing) {
        lose(peer, FI_ECONNRESET, "it has closed its endpoint");
    } else if ((session.agreed_to_part || peer.state == PeerState::leaving) && fault.code == FI_ECONNRESET &&
               rdm) {
        part(peer);
    } else {
        lose(peer, fault.code, fault.reason);
    }
    destroy_if_unused(peer);
}

bool send_introduction(Peer& peer) noexcept {
    if (!peer.session.owes_introduction) return true;
    OutgoingFrame frame(peer, sizeof(wire::Introduction));
    if (!frame) return false;
    frame.put(wire::Introduction{frame.header(wire::Type::introduction),
                                 uint64_t(peer.endpoint.gate.demanded_token())});
    frame.commit();
    peer.session.owes_introduction = false;
    return true;
}

void on_introduction(Peer& peer, FrameReader frame) { set_token(peer, frame.take<Token>()); }

void on_timer(Peer& peer, TimePoint now) noexcept {
    if (peer.state == PeerState::leaving) return continue_leaving(peer, now);
    if (peer.state == PeerState::connected) return watch_withdrawals(peer);
    if (peer.state != PeerState::backing_off) return keep_waiting(peer, now);
    if (peer.patience.expired() || now >= peer.next_step) return attempt(peer);
    look_again(peer, peer.next_step);
}

void look_after_peers(Endpoint& endpoint) noexcept {
    bool any_unwatched = false;
    for (Peer& peer : endpoint.peers) {
        try_to_confirm_tally(peer);
        if (peer.removed || peer.session.peer_asks_to_part || !peer.requests.empty())
            endpoint.engine.flush_soon(peer);
        dial_to_compare_tallies(peer);
        any_unwatched |= peer.state == PeerState::idle && !peer.left;
        destroy_if_unused(peer);
    }
    if (!any_unwatched || endpoint.closing) return;
    for (const Inbox& inbox : endpoint.inboxes) {
        inbox.posted.for_each([&](const Operation& receive) {
            Peer* source = receive.peer;
            if (source && source->state == PeerState::idle && !source->left) dial_soon(*source);
        });
    }
}

} // namespace ibx
