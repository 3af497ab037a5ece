#include "link/link_set.h"

#include <cassert>

#include "support/failure.h"

namespace ibx {

LinkSet::LinkSet(std::span<const Device> devices, const FdSet& service_fds) : service_fds_(service_fds) {
    assert(devices.size() <= kMostLinks);
    for (const auto& device : devices) {
        const Link& link = *members_.emplace_back(Member{&device, device.open_link()}).link;
        wake_fds_.push_back(link.wake_fd());
        if (link.service_fd() >= 0) service_fds.add(link.service_fd());
    }
}

Link& LinkSet::activate(const Member& member) {
    Link& link = *member.link;
    if (!member.held_back.empty()) return link;
    Link*& slot = *std::ranges::find_if(active_, [&](Link* other) { return !other || other == &link; });
    if (!std::exchange(slot, &link)) link.arm(); // somebody may already be asleep
    return link;
}

ConnectionHandle LinkSet::connect(const Address& local, const Address& remote, bool to_self,
                                  const Greeter& greeting, bool may_use_shared_memory) {
    for (const Member& member : members_) {
        if ((member.device->traits.kind == LinkKind::self) != to_self) continue;
        if (member.device->traits.is_local && !to_self && !may_use_shared_memory) continue;
        if (ConnectionHandle connection =
                member.link->connect(local, remote, greeting(member.device->traits))) {
            connection->device = member.device;
            activate(member);
            return connection;
        }
    }
    return nullptr;
}

ConnectionHandle LinkSet::accept(std::unique_ptr<Request> request, Bytes greeting) {
    for (const Member& member : members_) {
        if (member.device->traits.kind != request->kind()) continue;
        ConnectionHandle connection = activate(member).accept(std::move(request), greeting);
        connection->device = member.device;
        return connection;
    }
    fail(FI_EINVAL,
         "the request came by a link that this domain lacks; open the domain from the request's fi_info");
}

bool LinkSet::redirect(Request& request) noexcept {
    for (const Member& member : members_) {
        if (member.device->traits.kind == request.kind()) return member.link->redirect(request);
    }
    return false;
}

void LinkSet::hold_back(std::span<const LinkEvent> events) noexcept {
    const Device* device = events.front().connection->device;
    Member& member =
        *std::ranges::find_if(members_, [=](const Member& each) { return each.device == device; });
    member.held_back = events;
    std::fill(std::remove(active_.begin(), active_.end(), member.link.get()), active_.end(), nullptr);
    service_fds_.mute(member.link->service_fd(), true);
    shortages_.error(
        "out of memory, so arriving messages wait with their senders; post receives and read completions, or "
        "raise the limit (ulimit -v)");
}

bool LinkSet::holds_back() const {
    return std::ranges::any_of(members_, [](const Member& member) { return !member.held_back.empty(); });
}

void LinkSet::retry_held_back(std::span<const LinkEvent> (*handle)(std::span<const LinkEvent>)) noexcept {
    for (Member& member : members_) {
        if (member.held_back.empty()) continue;
        member.held_back = handle(member.held_back);
        if (!member.held_back.empty()) continue;
        service_fds_.mute(member.link->service_fd(), false);
        activate(member);
    }
}

void LinkSet::arm() noexcept {
    for (Link* const* link = active_.data(); *link; ++link) (*link)->arm();
    for (const Member& member : members_) {
        if (!member.held_back.empty()) member.link->arm(); // or its descriptor would stay readable
    }
}

TimePoint LinkSet::service(TimePoint now) noexcept {
    TimePoint next = kNever;
    for (const Member& member : members_) {
        if (member.held_back.empty()) next = std::min(next, member.link->service(now));
    }
    return next;
}

void LinkSet::report(Statistics& statistics) const {
    for (const Member& member : members_) member.link->report(statistics);
}

std::string LinkSet::describe() const {
    std::string text;
    for (const Member& member : members_) text += member.link->describe();
    return text;
}

bool LinkSet::has_local_link() const {
    return std::ranges::any_of(members_, [](const Member& each) {
        return each.device->traits.is_local && each.device->traits.kind != LinkKind::self;
    });
}

} // namespace ibx
