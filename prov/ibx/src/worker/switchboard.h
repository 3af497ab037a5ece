#pragma once

#include "session/peer_table.h"
#include "support/threads/service.h"
#include "worker/domain.h"

namespace ibx {

// The one address of a scalable endpoint. The service thread takes its connection requests, and puts each
// through to the context that it calls. That context's own gate and worker do the rest.
class Switchboard final : Service::Task {
public:
    // Throws Failure.
    Switchboard(const Domain& domain, const Address& source, size_t contexts);
    ~Switchboard();

    Address address() const { return listeners_.address(); }

    // Gives an endpoint the requests for that context, as its listeners. Those that came before have waited,
    // and once the listeners are gone, callers are refused as by a closed port.
    void put_through(uint8_t context, PeerTable& to, const FdSet& watcher);

private:
    struct Line;
    class Extension;

    TimePoint serve(TimePoint now, bool signalled) noexcept override;
    void pass_on(std::unique_ptr<Request> request);

    const FdSet watched_;
    Listeners listeners_;
    Gate gate_{false, {}}; // only for the requests that cannot be read
    std::vector<std::shared_ptr<Line>> lines_;
    std::optional<Service::Membership> membership_;
};

} // namespace ibx
