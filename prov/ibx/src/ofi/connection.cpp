// An active endpoint's fi_cm calls.

#include "link/ports.h"
#include "ofi/addresses.h"
#include "ofi/endpoint.h"
#include "session/loss.h"
#include "session/setup/answering.h"
#include "session/setup/dialling.h"

namespace ibx::ofi {
namespace {

Bytes connection_data(const void* data, size_t size) {
    require(data || size == 0, "the connection data is missing");
    return {static_cast<const std::byte*>(data), size};
}

// As Ep::control_call(), for the calls that make the one connection. They enable the endpoint first.
int connecting_call(fid_ep* handle, auto body) {
    const int result = Ep::control_call(
        handle, [](const Ep& ep) { require(ep.core->peers.is_msg, "only FI_EP_MSG connects", FI_ENOSYS); });
    if (result != 0) return result;
    if (const int error = guarded([&] { Ep::from(handle).enable(); })) return error;
    return Ep::control_call(handle, [&](Ep& ep) {
        require(ep.core->peers.all.empty(), "an endpoint connects once; open a new one", FI_EOPBADSTATE);
        body(ep);
    });
}

Peer& connected_peer(Ep& ep) {
    require(ep.core->peers.is_msg, "only FI_EP_MSG has a peer", FI_ENOSYS);
    require(!ep.core->peers.all.empty(), "the endpoint is not connected", FI_ENOTCONN);
    return ep.core->peers.all.front();
}

int set_name(fid* handle, void* address, size_t size) {
    return Ep::control_call(handle, [&](Ep& ep) {
        const auto parsed = Address::from(address, size);
        require(parsed && parsed->family() == ep.domain->family,
                "the name is not a socket address of the domain's format");
        require(ep.core->peers.is_msg ? ep.core->peers.all.empty() : !ep.enabled,
                "the endpoint's name is in use already", FI_EOPBADSTATE);
        Address wanted = parsed->port() == 0 ? parsed->with_port(ep.source.port()) : *parsed;
        if (ep.core->peers.is_msg)
            wanted = check_source(ep.domain->core.port(), wanted, ep.domain->core.settings);
        ep.core->peers.listeners.reset();
        const Address before = std::exchange(ep.source, wanted);
        try {
            ep.claim_address();
        } catch (...) {
            ep.source = before;
            throw;
        }
        if (ep.core->peers.is_msg) ep.core->peers.name = public_name(ep.domain->core.port(), wanted);
    });
}

int get_name(fid* handle, void* address, size_t* size) {
    return Ep::control_call(handle, [&](Ep& ep) {
        ep.claim_address();
        return copy_name_out(ep.core->peers.name, address, size);
    });
}

int get_peer(fid_ep* handle, void* address, size_t* size) {
    return Ep::control_call(handle,
                            [&](Ep& ep) { return copy_name_out(connected_peer(ep).name, address, size); });
}

int connect(fid_ep* handle, const void* address, const void* data, size_t size) {
    return connecting_call(handle, [&](Ep& ep) {
        const auto remote = address ? Address::from(address) : ep.destination;
        require(remote && remote->family() == ep.source.family(),
                "fi_connect needs a socket address of the endpoint's format");
        dial(add_only_peer(ep.core->peers, public_name(ep.domain->core.port(), *remote),
                           connection_data(data, size)));
    });
}

int accept(fid_ep* handle, const void* data, size_t size) {
    return connecting_call(handle, [&](Ep& ep) {
        const Bytes answer = connection_data(data, size);
        std::optional<Caller> caller = take_request(ep.request);
        require(caller.has_value(),
                "the endpoint has no open request; open it from the fi_info of FI_CONNREQ", FI_EOPBADSTATE);
        accept_request(ep.core->peers, std::move(*caller), answer);
    });
}

int shut_down(fid_ep* handle, uint64_t flags) {
    Ep& ep = Ep::from(handle);
    return guarded([&] {
        require_flags(flags, 0);
        {
            const Turn turn(ep);
            const BiasedLock::AnyThread held(ep.worker->lock);
            if (connected_peer(ep).state() == PeerState::ended || ep.core->matcher.ended) return 0;
            ep.core->peers.closing = true;
        }
        ep.pool.before_sleep(*ep.worker);
        drain(ep.core);
        const BiasedLock::AnyThread held(ep.worker->lock);
        if (!ep.core->peers.lingers) {
            report_requests_early(connected_peer(ep));
            fail_operations(connected_peer(ep), FI_ECANCELED, kShutDown);
        }

        ep.core->peers.routes.set(0, nullptr);
        ep.core->matcher.fail_receives(nullptr, FI_ECANCELED, kShutDown);
        // As with the verbs provider, both sides hear of it; programs wait for that before they close.
        ep.core->reporter.events->push({.type = FI_SHUTDOWN, .subject = &ep.fid});
        return 0;
    });
}

} // namespace

fi_ops_cm connection_ops{sizeof(fi_ops_cm), set_name, get_name,     get_peer,  connect,
                         kUnsupported,      accept,   kUnsupported, shut_down, join_group};

} // namespace ibx::ofi
