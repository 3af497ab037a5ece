#include "link/rails/dormant_channel.h"

namespace ibx::rails {
namespace {

// A domain has only a few addresses, and each is longer than its number.
uint16_t number_of_host(std::vector<Address>& hosts, const Address& address) {
    const auto known =
        std::ranges::find_if(hosts, [&](const Address& host) { return host.same_host(address); });
    if (known != hosts.end()) return known - hosts.begin();
    hosts.push_back(address);
    return hosts.size() - 1;
}

} // namespace

bool Channel::is_at_rest() {
    if (state_ != State::up || Hook<Connected>::linked() || Hook<Scheduled>::linked() || dialling_)
        return false;
    log_.acknowledge(acked);
    const bool owes_nothing = log_.unacked() == 0 && unconfirmed_ == 0 && !blocked_ && !owes_sync_ &&
                              !awaits_synced_ && !striper_.has_waiting() && !striper_.has_finished();
    if (!owes_nothing || expects_end || withholds_credits_) return false;
    if (lanes_.empty()) return parked_;
    return for_datagrams_ && lanes_.first() == lanes_.last() && carrier_->is_healthy() && !carrier_->extras &&
           !carrier_->owes_synced && for_datagrams_->is_at_rest();
}

Dormant* Channel::fall_dormant() noexcept try {
    return is_at_rest() ? new DormantChannel(*this) : nullptr;
} catch (const std::bad_alloc&) {
    return nullptr;
}

DormantChannel::DormantChannel(Channel& channel)
    : link_(channel.link_),
      host_(channel.host_),
      ticket_(channel.ticket_),
      locator_(channel.locator_),
      next_lane_(channel.next_lane_),
      peer_next_lane_(channel.peer_next_lane_),
      sent_(channel.log_.sent()),
      received_(channel.received),
      local_host_(number_of_host(link_.local_hosts, channel.local_)),
      local_port_(channel.local_.port()),
      join_port_(channel.join_port_),
      proven_ports_(channel.proven_ports_),
      knows_ports_(channel.knows_ports_) {
    if (Lane* const lane = channel.carrier_) {
        route_ = lane->route;
        lane_ = lane->number;
        slot_ = static_cast<datagram::DatagramConnection*>(lane->qp.release())->leave_dormant(this);
    }
    link_.device = channel.device;
    channel.close();
    link_.dormant_by_ticket.add(*this, ++link_.dormant_channels / kTicketsPerBucket,
                                [](const DormantChannel& dormant) { return dormant.ticket_.id; });
}

// If its lane has gone meanwhile, the channel is parked. It had nothing to fence, and answers the peer's
// fence as for any lane that it has forgotten.
Channel& DormantChannel::stir() {
    if (awake_) return *awake_;
    std::unique_ptr<Channel, ConnectionCloser> channel(
        new Channel(link_, link_.local_hosts[local_host_].with_port(local_port_)));
    channel->host_ = host_;
    link_.hosts.watch(*host_);
    channel->parked_ = true;
    if (datagram::DatagramLink* const datagrams = route_ ? route_->rail.datagrams() : nullptr) {
        auto lane = std::make_unique<Lane>(*route_, lane_);
        if (datagram::DatagramHandle connection = datagrams->wake(slot_, this)) {
            lane->up = lane->is_datagram = true;
            channel->set_carrier(&channel->add_lane(std::move(lane), std::move(connection)));
            channel->parked_ = false;
        }
    }
    channel->state_ = Channel::State::up;
    channel->owner = owner;
    channel->device = link_.device;
    channel->ticket_ = ticket_;
    channel->locator_ = locator_;
    channel->next_lane_ = next_lane_;
    channel->peer_next_lane_ = peer_next_lane_;
    channel->log_.resume_at(channel->acked = channel->sent_at_tick_ = sent_);
    channel->received = received_;
    channel->join_port_ = join_port_;
    channel->proven_ports_ = proven_ports_;
    channel->knows_ports_ = knows_ports_;
    channel->quiet_since_ = now();
    channel->set_gates();
    channel->file_ticket();
    if (link_.channels == 1) link_.service_event.signal(); // the link ticks only while it has any
    unlink();
    --link_.dormant_channels;
    return *(awake_ = channel.release());
}

ConnectionHandle DormantChannel::wake() {
    Channel& channel = stir();
    channel.owes_woken_ = false;
    delete this;
    return ConnectionHandle(&channel);
}

void DormantChannel::close() noexcept {
    if (awake_) {
        awake_->close();
    } else {
        if (route_ && route_->rail.datagrams()) route_->rail.datagrams()->drop(slot_, this);
        --link_.dormant_channels;
    }
    delete this;
}

} // namespace ibx::rails
