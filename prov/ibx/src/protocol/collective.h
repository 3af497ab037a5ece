#pragma once

#include "match/matcher.h"

// Collectives in one round: each member sends straight to all who need its data. That is simple and
// right, not fast. The messages are untagged ones with a tag, which no receive of the application takes.
namespace ibx {

constexpr size_t kMostMembers = 1024;

class Collective final : Compound {
public:
    using Ending = std::function<void(int error, std::string_view reason)>;

    // Calls `plan` to post the messages, and `ending` once they have all ended. If `plan` throws, so does
    // this, and `ending` is never called.
    static void run(Matcher& matcher, uint64_t group_tag, const std::function<void(Collective&)>& plan,
                    Ending ending);

    void send(Peer& to, const void* payload, size_t size);
    void receive(Peer& from, void* buffer, size_t size);

    // Memory that lives as long as the collective.
    std::byte* scratch(size_t size);

private:
    Collective(Matcher& matcher, uint64_t tag) : matcher_(matcher), tag_(tag) { ++matcher.collectives; }
    ~Collective() { --matcher_.collectives; }

    void end_part(const Operation& part, int error) noexcept override;
    void release() noexcept;

    Matcher& matcher_;
    const uint64_t tag_;
    size_t open_parts_ = 1; // the plan counts as one
    int error_ = 0;
    std::vector<std::byte> scratch_;
    Ending ending_;
};

} // namespace ibx
