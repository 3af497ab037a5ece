#include "protocol/collective.h"

#include "protocol/receive.h"
#include "protocol/send.h"
#include "session/setup/backoff.h"

namespace ibx {

void Collective::run(Matcher& matcher, uint64_t group_tag, const std::function<void(Collective&)>& plan,
                     Ending ending) {
    const auto let_go = [](Collective* collective) { collective->release(); };
    const std::unique_ptr<Collective, decltype(let_go)> collective(new Collective(matcher, group_tag));
    plan(*collective);
    collective->ending_ = std::move(ending);
}

// Always by rendezvous, which keeps both ends off the small-message path.
void Collective::send(Peer& to, const void* payload, size_t size) {
    to.table.operations.reserve(); // so that a part which is counted is also posted
    ++open_parts_;
    post_send(to, {payload, size, nullptr},
              {kIsPart | FI_MSG | FI_SEND | FI_MATCH_COMPLETE, tag_, 0, static_cast<Compound*>(this)});
}

void Collective::receive(Peer& from, void* buffer, size_t size) {
    Operation& part = from.table.operations.take(Role::receive, kIsPart | FI_MSG | FI_RECV,
                                                 static_cast<Compound*>(this), &from);
    part.as_receive() = {.tag = tag_};
    part.buffer.assign(buffer, size);
    ++open_parts_;
    post_receive(matcher_, part);
    // As for a send, a successor is looked for, and the part fails if there is none.
    if (from.left && from.state() == PeerState::idle) dial_soon(from);
}

std::byte* Collective::scratch(size_t size) {
    scratch_.resize(size);
    return scratch_.data();
}

void Collective::end_part(const Operation& part, int error) noexcept {
    if (!error && part.role == Role::receive && part.length != part.buffer.size()) error = FI_ETRUNC;
    if (!error_) error_ = error;
    release();
}

void Collective::release() noexcept {
    if (--open_parts_ > 0) return;
    if (ending_ && !matcher_.peers.closing)
        ending_(error_, error_ == FI_ETRUNC ? "the members disagree about the size of a collective"
                                            : "a member of the collective cannot be reached");
    delete this;
}

} // namespace ibx
