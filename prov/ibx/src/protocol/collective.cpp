#include "protocol/collective.h"

#include "protocol/receive.h"

namespace ibx {

void Collective::run(Endpoint& endpoint, uint64_t group_tag, const std::function<void(Collective&)>& plan,
                     Ending ending) {
    const auto let_go = [](Collective* collective) { collective->release(); };
    const std::unique_ptr<Collective, decltype(let_go)> collective(new Collective(endpoint, group_tag));
    plan(*collective);
    collective->ending_ = std::move(ending);
}

Operation& Collective::add_part(Role role, uint64_t flags, Peer& peer, const void* memory, size_t size) {
    Operation& part = endpoint_.engine.operations.take(role, kPartOfCollective | FI_MSG | flags, this, &peer);
    Operations::start(part, size);
    part.tag = tag_;
    part.ignore = part.data = 0;
    part.buffer.assign(memory, size);
    ++open_parts_;
    return part;
}

// Always by rendezvous, which keeps both ends off the small-message path.
void Collective::send(Peer& to, const void* payload, size_t size) {
    submit(add_part(Role::send, FI_SEND | FI_MATCH_COMPLETE, to, payload, size));
}

void Collective::receive(Peer& from, void* buffer, size_t size) {
    post_receive(endpoint_, add_part(Role::receive, FI_RECV, from, buffer, size));
}

std::byte* Collective::scratch(size_t size) {
    scratch_.resize(size);
    return scratch_.data();
}

void Collective::end_part(const Operation& part, int error) noexcept {
    auto& collective = *static_cast<Collective*>(part.context);
    if (!error && part.role == Role::receive && part.length != part.buffer.size()) error = FI_ETRUNC;
    if (!collective.error_) collective.error_ = error;
    collective.release();
}

void Collective::release() noexcept {
    if (--open_parts_ > 0) return;
    if (ending_ && !endpoint_.closing)
        ending_(error_, error_ == FI_ETRUNC ? "the members disagree about the size of a collective"
                                            : "a member of the collective cannot be reached");
    delete this;
}

} // namespace ibx
