#pragma once

#include "link/rails/channel.h"

// What is left of a channel that holds no queue pair and has nothing under way. The peer goes on as before,
// and its next frame or join brings the channel back.
namespace ibx::rails {

class DormantChannel final : public Dormant, public Hook<ByTicket> {
public:
    // Ends the channel, which must be at rest. If it throws bad_alloc, nothing has changed.
    explicit DormantChannel(Channel& channel);

    ConnectionHandle wake() override;
    void close() noexcept override;

    // Brings the channel back before the owner has asked for it. Throws bad_alloc.
    Channel& stir();
    bool is_joined_by(const Join& join, const Request& request) const {
        return join.proves(ticket_, peer_next_lane_, request);
    }

private:
    ~DormantChannel() = default;

    Shared& link_;
    Channel* awake_ = nullptr;
    std::shared_ptr<RemoteHost> host_;
    Route* route_ = nullptr; // of its lane, unless it is parked
    Ticket ticket_;
    Locator locator_;
    datagram::Slot slot_{};
    LaneNumber lane_{};
    uint32_t next_lane_;
    uint32_t peer_next_lane_;
    uint32_t sent_;
    uint32_t received_;
    uint16_t local_host_; // in Shared::local_hosts
    uint16_t local_port_;
    uint16_t join_port_;
    uint8_t proven_ports_;
    bool knows_ports_;
};

} // namespace ibx::rails
