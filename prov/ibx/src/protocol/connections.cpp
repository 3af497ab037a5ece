#include "protocol/connections.h"

#include <algorithm>

#include "protocol/directory.h"
#include "protocol/hello.h"
#include "protocol/loss.h"
#include "protocol/parting.h"
#include "support/failure.h"
#include "support/interfaces.h"
#include "support/log.h"

namespace ibx {
namespace {

using namespace std::chrono_literals;
using Verdict = Hello::Verdict;

constexpr Duration kFirstBackoff = 1ms;
constexpr Duration kLongestBackoff = 500ms;
constexpr size_t kRequestsPerVisit = 64;

std::vector<std::byte> greeting(Endpoint& endpoint, Verdict verdict = Verdict::welcome) {
    const bool counts_rma = endpoint.counters.remote_write || endpoint.counters.remote_read;
    return Hello{.connected_endpoint = endpoint.connected_type,
                 .one_sided = endpoint.engine.regions.mode().one_sided && !counts_rma,
                 .verdict = verdict,
                 .name = endpoint.name,
                 .incarnation = endpoint.incarnation,
                 .serial = ++endpoint.hellos_sent,
                 .data = endpoint.connection_data}
        .encode();
}

void start_clock(Peer& peer) {
    peer.deadline = now() + peer.endpoint.engine.settings.connect_timeout;
    peer.backoff = kFirstBackoff;
}

void attach(Peer& peer, ConnectionHandle connection, PeerState state) {
    peer.connection = std::move(connection);
    peer.connection->owner = &peer;
    peer.state = state;
    peer.endpoint.engine.set_timer(peer, peer.deadline);
}

void remember(Peer& peer, const Hello& hello) {
    peer.incarnation = hello.incarnation;
    peer.serial = hello.serial;
    peer.session.one_sided = hello.one_sided;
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
        if (endpoint.connected_type) return false;
        // A closing endpoint has little patience with a peer that is not there, and none if it has left.
        const TimePoint began = peer.deadline - endpoint.engine.settings.connect_timeout;
        return !endpoint.closing ||
               (!peer.ever_connected && now() < began + endpoint.engine.settings.close_timeout / 10);
    }
    // A route may yet appear, but never to another host's loopback address.
    if (error == FI_EHOSTUNREACH) return !peer.name.is_loopback() || means_here(peer.name);
    return error == FI_EAGAIN || error == FI_ETIMEDOUT;
}

void attempt_failed(Peer& peer, int error, std::string_view cause) noexcept {
    const TimePoint time = now();
    if (!is_worth_retrying(peer, error) || time >= peer.deadline) {
        return lose(peer, error == FI_EAGAIN ? FI_ETIMEDOUT : error, cause);
    }
    peer.connection.reset();
    peer.session = {};
    peer.state = PeerState::backing_off;
    ++peer.endpoint.counts.connect_retries;
    // Jitter keeps a crowd from coming back all at once.
    const Duration pause = peer.backoff / 2 + Duration(random_bits() % peer.backoff.count());
    peer.backoff = std::min(2 * peer.backoff, kLongestBackoff);
    peer.endpoint.engine.set_timer(peer, std::min(time + pause, peer.deadline));
}

void attempt(Peer& peer) noexcept try {
    Endpoint& endpoint = peer.endpoint;
    const bool to_self = !endpoint.connected_type && peer.name == endpoint.name;
    const Address remote = peer.name.with_scope_of(endpoint.name);
    // FI_EP_MSG connects from the port that it was given; that of FI_EP_RDM is taken by its listener.
    const Address local = endpoint.connected_type ? endpoint.name : endpoint.name.with_port(0);
    if (ConnectionHandle connection = endpoint.engine.connect(local, remote, to_self, greeting(endpoint))) {
        attach(peer, std::move(connection), PeerState::dialling);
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

// One connection per pair. Of two crossing requests, that of the higher incarnation wins.
Verdict judge(const Peer* peer, const Hello& hello, const Request& request) {
    if (!peer || peer->state == PeerState::idle || peer->state == PeerState::backing_off)
        return Verdict::welcome;
    const Endpoint& endpoint = peer->endpoint;
    if (peer->state == PeerState::dialling) {
        return hello.incarnation > endpoint.incarnation ? Verdict::welcome : Verdict::crossing;
    }
    if (hello.incarnation != peer->incarnation) return Verdict::welcome;
    // A request that is newer than the connection means that the peer has lost it, unless it takes this
    // endpoint, under another address, for a stranger.
    const bool newer = static_cast<int32_t>(hello.serial - peer->serial) > 0;
    const bool same_address = request.local_address().same_host(peer->connection->local_address());
    return newer && same_address ? Verdict::welcome : Verdict::duplicate;
}

void make_way(Peer& peer, const Hello& hello) {
    if (!peer.is_up()) return hang_up(peer);
    if (hello.incarnation != peer.incarnation) return lose(peer, FI_ECONNRESET, "it has restarted");
    if (peer.state == PeerState::leaving || peer.session.agreed_to_part) return part(peer);
    fail_operations(peer, FI_ECONNRESET, "the peer lost the connection and made a new one");
}

void answer(Endpoint& endpoint, std::unique_ptr<Request> request) {
    const std::optional<Hello> hello = screen(*request, false);
    if (!hello) return;
    if (hello->incarnation == endpoint.incarnation) { // itself, under another address
        return request->reject(greeting(endpoint, Verdict::duplicate));
    }
    Peer* known = find_peer(endpoint, hello->name);
    const Verdict verdict = judge(known, *hello, *request);
    if (verdict != Verdict::welcome) return request->reject(greeting(endpoint, verdict));

    Peer& peer = known ? *known : add_peer(endpoint, hello->name);
    const bool clock_runs = peer.state == PeerState::dialling || peer.state == PeerState::backing_off;
    make_way(peer, *hello);
    hang_up(peer); // part() may have dialled
    if (!clock_runs) start_clock(peer);
    try {
        attach(peer, endpoint.engine.accept(std::move(request), greeting(endpoint)), PeerState::accepting);
        remember(peer, *hello);
    } catch (...) {
        if (!peer.requests.empty()) attempt_failed(peer, FI_EAGAIN, "its request could not be accepted");
        throw;
    }
}

void on_rejected(Peer& peer, const Hello& answer) {
    Endpoint& endpoint = peer.endpoint;
    if (answer.connected_endpoint != endpoint.connected_type) {
        return lose(peer, FI_ECONNREFUSED, kOtherEndpointType);
    }
    if (endpoint.connected_type || answer.verdict == Verdict::refused) {
        return lose(peer, FI_ECONNREFUSED, "it rejected the connection", answer.data);
    }
    Peer* twin = find_peer(endpoint, answer.name);
    if (!twin && answer.name == endpoint.name) twin = &add_peer(endpoint, answer.name);
    if (!twin || twin == &peer)
        return attempt_failed(peer, FI_EAGAIN, "it keeps an earlier connection to this endpoint");
    merge(peer, *twin);
    if (twin->state == PeerState::idle) dial(*twin);
}

Peer& only_peer(Endpoint& endpoint, const Address& name, Bytes data) {
    endpoint.connection_data.assign(data.begin(), data.begin() + std::min(data.size(), kMaxConnectionData));
    endpoint.routes.reserve(1);
    return add_peer(endpoint, name);
}

} // namespace

void dial(Peer& peer) noexcept {
    start_clock(peer);
    attempt(peer);
}

void connect_endpoint(Endpoint& endpoint, const Address& remote, Bytes data) {
    dial(only_peer(endpoint, remote, data));
}

void accept_request(Endpoint& endpoint, std::unique_ptr<Request> request, Bytes data) {
    const Hello hello = Hello::decode(request->greeting());
    Peer& peer = only_peer(endpoint, request->remote_address(), data);
    peer.state = PeerState::ended; // unless all goes well
    start_clock(peer);
    attach(peer, endpoint.engine.accept(std::move(request), greeting(endpoint)), PeerState::accepting);
    remember(peer, hello);
}

void answer_requests(Endpoint& endpoint) noexcept {
    for (size_t i = 0; endpoint.accepting && i < kRequestsPerVisit; ++i) {
        std::unique_ptr<Request> request = endpoint.listeners->next();
        if (!request) return;
        const Address caller = request->remote_address();
        try {
            answer(endpoint, std::move(request));
        } catch (const std::exception& caught) {
            log::error("cannot accept a connection from ", caller, ": ", caught.what());
        }
    }
}

void on_up(Peer& peer) {
    Endpoint& endpoint = peer.endpoint;
    const Settings& settings = endpoint.engine.settings;
    const ConnectionTraits& link = peer.connection->traits;
    Session& session = peer.session;

    Hello answer;
    if (peer.state == PeerState::dialling) {
        answer = Hello::decode(peer.connection->greeting());
        remember(peer, answer);
        if (!endpoint.connected_type) learn_own_name(peer, answer.name);
    }
    if (endpoint.connected_type) {
        endpoint.name = peer.connection->local_address();
        endpoint.events->push(
            {.type = FI_CONNECTED, .subject = endpoint.handle, .data = std::move(answer.data)});
        endpoint.routes.assign(1, &peer);
    }

    session.one_sided &= link.checks_keys && endpoint.ordering != Ordering::after_sends;
    session.eager_limit = std::max(settings.eager_limit.value_or(link.eager_limit), kInjectSize);
    session.direct_limit = settings.rendezvous == RendezvousMode::copy
                               ? SIZE_MAX
                               : std::max<size_t>(settings.direct_limit.value_or(link.direct_limit), 1);
    peer.state = PeerState::connected;
    peer.ever_connected = true;
    peer.left = false;
    ++endpoint.counts.connections;
    endpoint.engine.set_timer(peer, kNever);
    endpoint.engine.flush_soon(peer);
}

void on_down(Peer& peer) {
    const Fault fault = peer.connection->fault;
    const Session& session = peer.session;
    const bool rdm = !peer.endpoint.connected_type;
    if (peer.state == PeerState::dialling) {
        const Bytes answer = peer.connection->greeting();
        if (fault.code == FI_ECONNREFUSED && !answer.empty()) return on_rejected(peer, Hello::decode(answer));
        return attempt_failed(peer, fault.code, fault.reason);
    }
    if (peer.state == PeerState::accepting && rdm && fault.code != EPROTO) {
        peer.requests.empty() ? hang_up(peer) : attempt_failed(peer, FI_EAGAIN, fault.reason);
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

void on_timer(Peer& peer, TimePoint now) noexcept {
    if (peer.state == PeerState::leaving) return continue_leaving(peer, now);
    if (peer.state == PeerState::backing_off) return attempt(peer);
    // On this host, a request that is still open proves that the peer lives. It may be in a debugger.
    if (!peer.endpoint.connected_type && peer.connection->traits.kind <= LinkKind::shm) return;
    lose(peer, FI_ETIMEDOUT,
         "no answer within FI_IBX_CONNECT_TIMEOUT; check the address, the peer and the network");
}

void look_after_peers(Endpoint& endpoint) noexcept {
    bool any_unwatched = false;
    for (Peer& peer : endpoint.peers) {
        if (peer.removed || peer.session.peer_asks_to_part) endpoint.engine.flush_soon(peer);
        any_unwatched |= peer.state == PeerState::idle && !peer.left;
        destroy_if_unused(peer);
    }
    if (!any_unwatched || endpoint.closing) return;

    List<Peer, TimerTag> awaited; // idle peers have no timer, so that hook is free
    for (const Inbox& inbox : endpoint.inboxes) {
        inbox.posted.for_each([&](const Operation& receive) {
            Peer* source = receive.peer;
            if (source && source->state == PeerState::idle && !source->left && !awaited.holds(*source)) {
                awaited.push_back(*source);
            }
        });
    }
    while (!awaited.empty()) dial(awaited.pop_front());
}

} // namespace ibx
