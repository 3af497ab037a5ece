#pragma once

#include "match/matcher.h"

namespace ibx {

// The untagged receives of a shared context (fi_srx_context), which several endpoints draw on. A receive
// moves to a member once that has a message for it, and is an ordinary one from then on. So while any wait
// here, no member holds an untagged message.
class SharedReceives {
public:
    explicit SharedReceives(Operations& operations) : operations_(operations) {}

    // `flags` are added to the receives that go to this member.
    void join(Matcher& member, uint64_t flags);
    // The member takes no more receives, and its queue still reports those that are cancelled.
    void pass_over(Matcher& member) noexcept;
    static void leave(Matcher& member) noexcept;

    // Gives the member whose turn it is to take a receive, if any holds a message.
    Matcher* add(Operation& receive);
    // The oldest receive, for a member that has a message. If there is none, the member waits for its turn.
    Operation* take_for(Matcher& member);

    // Reports to a member's completion queue, since the context has none.
    void cancel(void* context);
    void drop_all() noexcept;

private:
    Operation& take(Operation& receive) noexcept;

    Operations& operations_;
    List<Matcher> waiting_; // members that may hold a message, in the order of their turns
    List<Matcher> others_;
    List<Operation> posted_;
    ContextIndex by_context_;
};

} // namespace ibx
