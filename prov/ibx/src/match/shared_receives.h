#pragma once

#include "worker/worker.h"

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
    // Posts the oldest receive on a member at which a message is arriving. With none, the member waits.
    void hand_to(Endpoint& endpoint);
    // Reports to a member's completion queue, since the context has none.
    void cancel(void* context);
    void drop_all() noexcept;

private:
    Operation& take(Operation& receive) noexcept;

    Engine& engine_;
    List<Endpoint, Sharing> waiting_; // members that may hold a message, in the order of their turns
    List<Endpoint, Sharing> others_;
    List<Operation> posted_;
    ContextIndex by_context_;
};

} // namespace ibx
