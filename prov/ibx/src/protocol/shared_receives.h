#pragma once

#include "protocol/engine.h"

namespace ibx {

// Untagged receives that several endpoints draw on. A receive moves to an endpoint once it has a
// message there, and is an ordinary one from then on. So while any wait here, no member holds an
// untagged message.
class SharedReceives {
public:
    explicit SharedReceives(Engine& engine) : engine_(engine) {}

    // `flags` are added to the receives that go to this endpoint.
    void join(Endpoint& endpoint, uint64_t flags);
    void leave(Endpoint& endpoint) noexcept;

    void post(Operation& receive);

    // Posts the oldest receive, if there is one, on a member at which a message is arriving.
    void hand_to(Endpoint& endpoint);

    // Reports to a member's completion queue, since the context has none.
    void cancel(void* context);
    void drop_all() noexcept;

private:
    Engine& engine_;
    std::vector<Endpoint*> members_;
    List<Operation> posted_;
};

} // namespace ibx
