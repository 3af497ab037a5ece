#include "relay.h"

#include "link/rails/relaying.h"
#include "link/verbs/wire.h"
#include "support/failure.h"

namespace ibx::proxyd {
namespace {

using Kind = LinkEvent::Kind;
using proxy::bytes_of;

// How long the frames of a client that has gone may take to reach its peer.
constexpr auto kLinger = std::chrono::seconds(2);

constexpr unsigned kCompletionBatch = proxy::kWindow / 4;

// Only a chain's last WR is signalled. If one chain filled the send queue, the wire would stand idle while
// the next is copied.
constexpr size_t kBytesPerDoorbell = 60 << 10;

// The largest frame spills a few bytes into one more packet, which a stream is faster without.
size_t in_whole_packets(size_t max_frame) {
    constexpr size_t kLargestMtu = 4096;
    const size_t whole =
        (max_frame + verbs::kFrameHeaderSize) / kLargestMtu * kLargestMtu - verbs::kFrameHeaderSize;
    return whole >= kMinFrame ? whole : max_frame;
}

} // namespace

Relay::Relay(ConnectionHandle client) : client_(std::move(client)) { client_->owner = this; }

Relay& Relay::add_to(std::list<Relay>& home, ConnectionHandle client) {
    const auto place = home.emplace(home.end(), std::move(client));
    place->home_ = &home;
    place->place_ = place;
    return *place;
}

void Relay::join(std::shared_ptr<Adapter> adapter, ConnectionHandle peer) {
    adapter_ = std::move(adapter);
    peer_ = std::move(peer);
    peer_->owner = this;
}

bool Relay::on_event(const LinkEvent& event, RationedLog& log) noexcept {
    try {
        if (event.connection == client_.get()) {
            on_client_event(event);
        } else {
            on_peer_event(event);
        }
    } catch (const std::exception& caught) {
        log.error("closed a client's connection: ", caught.what());
        client_.reset();
        peer_.reset();
    }
    return unsettled();
}

bool Relay::unsettled() const {
    if (!client_) return true;
    if (!peer_) return adapter_ || to_client_.empty();
    return to_client_.empty() && !to_peer_.empty() && to_peer_.front().type == Record::Type::flush;
}

bool Relay::settle() noexcept {
    try {
        forward_waiting();
    } catch (const std::bad_alloc&) {
        peer_.reset();
    }
    if (!client_ && peer_ &&
        (max_frame_ == 0 || linger_->expired() || (to_peer_.empty() && peer_->drained()))) {
        peer_.reset();
    }
    if (!peer_) adapter_.reset();
    if (!peer_ && to_client_.empty()) client_.reset(); // what is in its ring stays readable
    return unsettled() && !finished();
}

void Relay::on_client_event(const LinkEvent& event) {
    if (event.kind == Kind::frame) return take_request({event.frame, event.size});
    if (event.kind != Kind::down) return tell_waiting();
    if (client_->fault.code == EPROTO) fail(EPROTO, client_->fault.reason);
    client_.reset();
    to_client_.clear();
    linger_.emplace(kLinger);
    forward_waiting();
}

void Relay::on_peer_event(const LinkEvent& event) {
    if (event.kind == Kind::frame) {
        if (event.size > max_frame_) return end_peer(EPROTO, "the peer sent a frame that is too long");
        tell(Record::Type::frame, {event.frame, event.size});
    } else if (event.kind == Kind::writable) {
        forward_waiting();
    } else if (event.kind == Kind::up && client_) {
        max_frame_ = std::min<size_t>(peer_->traits.max_frame, client_->traits.max_frame - sizeof(Record));
        const proxy::Up up{uint32_t(max_frame_), uint32_t(in_whole_packets(max_frame_)),
                           shm::encode(peer_->local_address()), proxy::Greeting(peer_->greeting())};
        tell(Record::Type::up, bytes_of(up));
    } else if (event.kind == Kind::down) {
        end_peer(peer_->fault.code, peer_->fault.reason, max_frame_ == 0 ? peer_->greeting() : Bytes());
    }
}

void Relay::end_peer(int error, std::string_view reason, Bytes greeting) {
    const proxy::Down down{static_cast<uint16_t>(error), proxy::Greeting(greeting), proxy::Reason(reason)};
    peer_.reset();
    to_peer_.clear();
    tell(Record::Type::down, bytes_of(down));
}

void Relay::take_request(Bytes entry) {
    const Record request = Record::parse_request(entry, max_frame_);
    if (max_frame_ == 0 || ++held_ > proxy::kWindow) proxy::malformed("a request came with no room for it");
    const Bytes body = entry.subspan(sizeof request);
    if (!peer_) return;
    if (!to_peer_.empty() || !forward(request.type, body))
        to_peer_.push_back({request.type, {body.begin(), body.end()}});
}

// Nothing goes out while the client is behind, since each frame would carry credits back to the peer.
bool Relay::forward(Record::Type type, Bytes body) {
    if (!to_client_.empty()) return false;
    if (type == Record::Type::flush) {
        if (!peer_->drained()) return false;
        ++completed_;
        tell(Record::Type::flushed);
        return true;
    }
    std::byte* frame = peer_->reserve(body.size());
    if (!frame) return false;
    std::memcpy(frame, body.data(), body.size());
    // The link is polled next, which rings one doorbell for the batch.
    unrung_bytes_ += body.size();
    if (unrung_bytes_ >= kBytesPerDoorbell) unrung_bytes_ = 0;
    peer_->commit({.more = unrung_bytes_ != 0});
    if (++completed_ >= kCompletionBatch) tell(Record::Type::completion);
    return true;
}

void Relay::forward_waiting() {
    while (peer_ && !to_peer_.empty() && forward(to_peer_.front().type, to_peer_.front().body))
        to_peer_.pop_front();
}

void Relay::tell(Record::Type type, Bytes body) {
    if (!client_ || (to_client_.empty() && write_record(type, body))) return;
    if (peer_) rails::withhold_credits(*peer_, true);
    to_client_.push_back({type, {body.begin(), body.end()}});
}

bool Relay::write_record(Record::Type type, Bytes body) {
    std::byte* entry = client_->reserve(sizeof(Record) + body.size());
    if (!entry) return false;
    const Record record{.type = type, .completed = uint16_t(completed_), .length = uint32_t(body.size())};
    std::memcpy(entry, &record, sizeof record);
    std::copy(body.begin(), body.end(), entry + sizeof record);
    client_->commit({});
    held_ -= std::exchange(completed_, 0);
    return true;
}

void Relay::tell_waiting() {
    if (to_client_.empty()) return;
    while (!to_client_.empty() && write_record(to_client_.front().type, to_client_.front().body))
        to_client_.pop_front();
    if (!to_client_.empty() || !peer_) return;
    rails::withhold_credits(*peer_, false);
    forward_waiting();
}

} // namespace ibx::proxyd
