#pragma once

#include "link/rails/striper.h"
#include "support/countdown.h"

// A connection that outlives its queue pairs, which are its *lanes*. Each side sends its frames on one lane,
// the *carrier*, and keeps them until the peer has them. When a lane breaks, both sides stop it and exchange
// what it brought in a *fence*; only then does the rest go again on another. `down` comes only when the peer
// is gone, has broken a rule, or has been out of reach for FI_IBX_PEER_TIMEOUT.
//
// channel.cpp has its traffic, channel_resume.cpp what follows a break, channel_dialling.cpp how it gets
// lanes, and channel_moving.cpp how it gives queue pairs up.
namespace ibx::rails {

// The course of getting a lane. It goes in rounds, each of which tries every wanted route once.
struct Dialling : Waiter {
    using Waiter::Waiter;

    void start_afresh() {
        tried = rounds = 0;
        next_round = {};
        unhurried = false;
        host_answers = false;
        choose_service_afresh();
    }
    void choose_service_afresh() {
        service.reset();
        was_unheard = insists = false;
    }
    void keep_answer(Bytes answer) {
        greeting.assign(answer.begin(), answer.end());
        remote = {};
    }
    // The attempt, whose `up` event is due.
    bool is_accepted() const { return !attempt->qp->has_failed() && !attempt->qp->peer_handshake().absent(); }
    // The peer has shown a sign of life.
    void restart_outage(Duration timeout) {
        if (outage) outage.emplace(timeout);
        last_round = false;
    }

    Lane* attempt = nullptr;
    Join join{};
    TimePoint began{}; // the attempt
    TimePoint look_due = kNever;
    bool was_queued = false;               // at the last look
    bool left_to_caller = false;           // the only route works, so a first contact waits for its answer
    std::optional<verbs::Service> service; // for the next attempt, as the other has been refused
    bool was_unheard = false;              // a request for datagrams
    bool insists = false;                  // as verbs::Preamble's
    TimePoint waiting_since = kNever;      // for room in the quota
    RouteSet tried = 0;
    TimePoint next_round{};
    unsigned rounds = 0;
    bool unhurried = false;               // the pause is long, as there was a lane to go on with
    unsigned vague_refusals = 0;          // in this round
    std::optional<uint8_t> refusing_port; // of the peer's, in this round
    bool peer_runs = false;               // its process has refused, and not only its kernel

    Fault fault;                     // of the lane that broke, or of a first contact's first attempt
    std::optional<Countdown> outage; // while no lane is up
    bool last_round = false;
    bool host_answers = false; // and the peer does not, so that is stopped

    // A first contact's request, and then its answer.
    std::vector<std::byte> greeting;
    Address remote;
};

class Channel final : public verbs::Stream,
                      public Hook<Alive>,
                      public Hook<Scheduled>,
                      public Hook<ByTicket>,
                      public Hook<Connected> {
public:
    Channel(Shared& link, const Address& local);

    std::byte* reserve(size_t size) noexcept override;
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    bool resumes_writes() noexcept override;
    bool takes_trailer(const Transfer& write) const noexcept override {
        return for_transfers_ && !is_striped(write);
    }
    void mark_trailer(Transfer& write) noexcept override {
        write.trailer = Transfer::Trailer::sent;
        write.trailer_number = log_.sent();
    }
    bool drained() noexcept override;
    bool awaits_path() noexcept override;
    bool awaits_turn() const override {
        return dialling_ && dialling_->attempt && dialling_->attempt->qp->awaits_turn();
    }
    void check_on_peer() noexcept override;
    Dormant* fall_dormant() noexcept override;
    bool may_fall_dormant() noexcept override { return is_at_rest(); }
    void close() noexcept override;
    Bytes greeting() const override;
    Address local_address() const override { return local_; }
    std::string describe() const override;
    void withhold_credits(bool withhold) noexcept;

    // The two ways to begin. Both throw.
    void connect(const Address& remote, Bytes greeting);
    void accept(verbs::VerbsRequest& request, Rail& rail, Bytes greeting);
    // Whether the request proves that it comes from this channel's peer.
    bool is_joined_by(const Join& join, const Request& request) const {
        return join.proves(ticket_, peer_next_lane_, request);
    }
    void accept_join(const Join& join, verbs::VerbsRequest& request, Rail& rail); // throws
    bool is_calling_from(uint16_t port) const;
    // For one that the peer has woken: its owner gets the `woken` event.
    void announce_waking() noexcept {
        owes_woken_ = true;
        schedule();
    }

    // Tells a caller to ask for the other service, if this one cannot or should not be had. `channel` is the
    // one that it would join, if any.
    static bool redirect(Shared& link, Rail& rail, verbs::VerbsRequest& request,
                         const Channel* channel) noexcept;
    // Asks quiet channels to give up their queue pairs, until that many more would fit in the quota. Says
    // whether it has asked any.
    static bool make_room_in(Shared& link, size_t wanted, TimePoint now) noexcept;

    // Makes the event of a lane its channel's, if nothing else is to be done about it.
    static bool adopt(LinkEvent& event) {
        const bool is_transfer = event.kind == LinkEvent::Kind::transferred;
        if (!is_transfer && event.kind != LinkEvent::Kind::confirmed) return false;
        auto& channel =
            static_cast<Channel&>(static_cast<verbs::VerbsConnection*>(event.connection)->stream());
        if (event.connection != channel.for_transfers_ || channel.carrier_->extras) return false;
        channel.transfers_done_ += is_transfer;
        channel.unconfirmed_ -= event.size; // 0 for a transfer
        event.connection = &channel;
        return true;
    }
    void on_lane_event(Lane& lane, const LinkEvent& event) noexcept;
    // Gives the events that are due and sends what has been waiting. It needs room in the batch.
    void progress() noexcept;
    // These two run in the link's service().
    void tick(TimePoint now, Duration since_last) noexcept;
    void continue_dialling(TimePoint now) noexcept;

private:
    friend class DormantChannel;

    enum class State : uint8_t { calling, accepting, up, failed, down };

    static constexpr uint8_t kFramesToEarn = 128; // sent within a second or so, they earn a queue pair

    std::byte* reserve_slow(size_t size) noexcept;
    inline void note_datagram_frame() noexcept;
    void on_refused() noexcept;
    bool send_slow(ShortFrame& frame) noexcept;
    bool make_room(size_t size) noexcept;
    bool is_striped(const Transfer& transfer) const {
        return host_->stripes && transfer.size() >= Striper::kShortestStriped;
    }
    void start_slow(Transfer& transfer) noexcept;
    void schedule() noexcept;
    void send_waiting();
    void send_notices(Lane& lane);
    bool send_ports(Lane& lane);
    void on_notice(Lane& lane, Bytes notice);
    void on_key_notice(Lane& lane, const KeyNotice& notice);
    void on_access_question(Lane& lane, const AccessQuestion& question);
    void take_ack(uint32_t count);
    void set_gates();
    void free_idle_memory(Lane& lane, Duration since_last);
    [[gnu::cold]] void go_down(int code, const auto&... reason) noexcept {
        if (state_ >= State::failed) return;
        fault.set(code, reason...);
        enter_failed();
    }
    void enter_failed() noexcept;
    void go_down_for(const std::exception& caught) noexcept;

    uint8_t stretch() const;
    void on_lane_broken(Lane& lane);
    void begin_outage(const Fault& why, Duration spent);
    void resend_fences();
    void on_fence(Lane& via, const Fence& fence);
    void settle_broken_lanes();
    void settle(Lane& lane);
    void settle_trailers(Lane& lane, uint32_t frames_at_peer);
    void rewind(uint32_t frames_at_peer);
    void send_fences();
    bool is_about_to_move() const { return moving_ && !owes_sync_ && !awaits_synced_; }
    void choose_carrier();
    void set_carrier(Lane* lane);
    void replay();
    void watch(Lane& lane, TimePoint now, Duration since_last);
    void stop_suspects();
    bool is_spare(const Lane& lane) const;
    Lane* best_lane() const;
    bool has_healthy_lane() const;
    bool has_up_lane() const;
    bool has_broken_lane() const;
    bool has_unsettled_lane() const;
    void remove(Lane& lane) noexcept;

    Dialling& need_dialling();
    bool is_attempt(const Lane& lane) const { return dialling_ && dialling_->attempt == &lane; }
    RouteSet wanted_routes() const;
    Route* next_route() const;
    bool has_just_accepted() const;
    Duration patience() const;
    bool keeps_waiting(TimePoint now);
    void attempt(Route& route, TimePoint now);
    void on_attempt_down(Lane& lane);
    void end_round(TimePoint now);
    void on_lane_up(Lane& lane);
    bool read_welcome(Lane& lane);
    void on_attempt_failed(Route& route, const Fault& why, const verbs::Handshake* answer);
    Lane& add_lane(Route& route, LaneNumber number, verbs::Service service, verbs::LaneHandle qp);
    Lane& add_lane(std::unique_ptr<Lane> lane, verbs::LaneHandle qp) noexcept;
    void accept_lane(Route& route, LaneNumber number, verbs::VerbsRequest& request, Bytes greeting,
                     const verbs::Preamble& preamble);
    void learn_ports(Lane& via, const PortList& list);
    PortList own_ports(const Rail& in_use) const;
    Address source_on(const Rail& rail) const;
    verbs::Preamble preamble_on(const Rail& rail) const;
    void file_ticket();

    bool has_queue_pair(bool retiring_too = false) const;
    void update_quota() noexcept;
    std::optional<verbs::Service> choose_service(Route& route, TimePoint now);
    bool tries_other_service(Route& route, verbs::Service asked, const Fault& why,
                             const verbs::Handshake& answer);
    void on_busy() noexcept;
    bool is_quiet(TimePoint now);
    bool could_retire() const;
    bool asks_to_retire(TimePoint now) noexcept;
    void on_retirement_notice(Lane& lane, NoticeType type);
    void continue_retiring(Lane& lane);
    void remove_retired(Lane& lane);
    void unpark();
    bool is_at_rest();

    // Each is the carrier's queue pair while the fast path may use it, and null otherwise.
    verbs::VerbsConnection* for_frames_ = nullptr;
    verbs::VerbsConnection* for_transfers_ = nullptr;
    datagram::DatagramConnection* for_datagrams_ = nullptr; // as `for_frames_`
    ReplayLog log_;
    Shared& link_;
    Lane* carrier_ = nullptr; // stays while it is broken, until the peer's fence says what it brought
    List<Lane> lanes_;        // owned
    Striper striper_;
    std::shared_ptr<RemoteHost> host_;
    std::unique_ptr<Dialling> dialling_;
    Ticket ticket_{};
    Address local_;
    uint32_t activity_when_quiet_ = 0;
    TimePoint quiet_since_{};
    uint32_t transfers_when_asked_ = 0; // to retire

    uint32_t next_lane_ = 0;
    uint32_t peer_next_lane_ = 0; // its lanes' numbers only grow
    uint32_t transfers_done_ = 0;
    uint32_t progress_at_settling_ = 0;
    uint32_t sent_at_tick_ = 0;
    uint16_t to_resend_ = 0;
    uint16_t unconfirmed_ = 0; // frames that asked for a `confirmed` event
    uint16_t confirmed_ = 0;   // of those, by the peer's fence
    uint16_t idle_milliseconds_ = 0;
    Locator locator_;          // of the peer, if it does without rdma_cm
    uint16_t join_port_ = 0;   // the peer's
    uint16_t call_port_ = 0;   // see Join
    uint8_t proven_ports_ = 0; // a bit for each that has had a lane; at the others, a stranger may refuse
    uint8_t fruitless_breaks_ = 0;
    uint8_t datagram_frames_ = 0; // sent lately
    State state_ = State::calling;
    bool blocked_ : 1 = false; // a `writable` event is owed
    bool owes_sync_ : 1 = false;
    bool awaits_synced_ : 1 = false;
    bool moving_ : 1 = false; // to a better carrier, once the peer has all that the present one took
    bool wants_stripes_ : 1 = false;
    bool wants_queue_pair_ : 1 = false;
    bool parked_ : 1 = false; // it wants no lane
    bool owes_woken_ : 1 = false;
    bool knows_ports_ : 1 = false;
    bool withholds_credits_ : 1 = false;
};

} // namespace ibx::rails
