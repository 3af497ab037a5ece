#pragma once

#include "link/datagram/shared.h"
#include "link/verbs/lane_connection.h"
#include "link/verbs/listener.h"

// A reliable connection in software, over the link's one UD queue pair. It delivers frames in order and makes
// no transfers. It ends after a short silence, and leaves it to its channel to find out whether the peer is
// stopped, dead or cut off. connection.cpp has its traffic, and connection_setup.cpp its start and end.
namespace ibx::datagram {

class DatagramConnection final : public verbs::LaneConnection,
                                 public Hook<Alive>,
                                 public Hook<Scheduled>,
                                 public Hook<Waiting>,
                                 public Hook<Timed> {
public:
    // For a new association, or for one that has been dormant.
    DatagramConnection(Shared& link, Slot slot);

    std::byte* reserve(size_t size) noexcept override;
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    bool drained() noexcept override;
    void close() noexcept override;
    Bytes greeting() const override { return peer_handshake().greeting(); }
    Address local_address() const override { return setup_->local; }
    std::string describe() const override;

    bool send_notice(Bytes notice) noexcept override;
    void withhold_credits(bool withhold) noexcept override;
    unsigned peer_window() const override { return Sender::kMostQueued; }
    const verbs::Handshake& peer_handshake() const override { return setup_->peer; }
    void forget_setup() override;
    bool awaits_turn() const override { return state_ == State::undialled; }
    bool awaits_turn_or_route() const override {
        return state_ == State::undialled || resolving_route_ ||
               (state_ == State::dialling && setup_->id->is_held_by_peer());
    }
    void probe() noexcept override;
    std::optional<uint64_t> awaited_after() const override;
    void break_off(int code, const char* reason) noexcept override { go_down(code, reason); }
    bool has_failed() const override { return state_ >= State::failed; }
    verbs::Arrivals arrivals() const noexcept override;

    // Probes a peer that has been idle for a while. Its channel calls this at each tick.
    void keep_alive(Duration since_last) noexcept;
    // It then bears a silence that is so many times as long.
    void stretch_patience(uint8_t factor) noexcept { stretch_ = factor; }
    // Whether nothing is under way in either direction.
    bool is_at_rest() const;
    // Ends this object as close() does, but leaves its association to `holder`, and tells the peer nothing.
    Slot leave_dormant(void* holder) noexcept;

    // These two throw Failure.
    void queue_connect(const Address& local, const Address& remote, Bytes greeting,
                       const verbs::Preamble& preamble);
    void accept(verbs::VerbsRequest& request, Bytes greeting, const verbs::Preamble& preamble);
    void start_connect() noexcept;
    void on_cm_event(const verbs::CmEvent& event) noexcept;

    // For a datagram that has the association's key. The fast path takes the next data frame, if it is whole.
    [[gnu::always_inline]] bool take_data_frame(const Header& header, Bytes payload) noexcept {
        if (header.type != PacketType::data || state_ != State::connected || !sender_.is_plausible(header) ||
            !receiver_.takes_whole(header)) {
            return false;
        }
        take_acks(header);
        note_arrival(header.wants_report);
        deliver(payload);
        return true;
    }
    void on_datagram(const Header& header, Bytes payload, const ibv_wc& completion) noexcept;
    void on_timer() noexcept;
    // Gives the events that are due and sends what has been waiting. It needs room in the batch.
    void progress() noexcept;

    [[gnu::cold]] void go_down(int code, const auto&... reason) noexcept {
        if (state_ >= State::failed) return;
        fault.set(code, reason...);
        enter(State::failed);
        schedule_and_wake();
    }

private:
    // States only advance. The state dump prints these names.
    enum class State : uint8_t {
        undialled, // waits for its turn to call
        dialling,  // resolves the address and the route, or awaits the peer's answer
        accepting, // awaits the peer's first datagram, which shows the way back
        replied,   // the peer has accepted, and `up` is due
        connected,
        failed,
        down, // `down` has been reported
    };

    [[gnu::always_inline]] void take_acks(const Header& header) noexcept {
        heard_ = true;
        if (is_after(header.frames, stream_->acked)) stream_->acked = header.frames;
        confirmed_ += sender_.on_ack(header);
        if (confirmed_ > 0 || blocked_ || (!sender_.is_drained() && sender_.may_send())) schedule();
    }
    [[gnu::always_inline]] void note_arrival(bool wants_report) noexcept {
        if (epoch_ != link_.epoch) [[unlikely]] {
            epoch_ = link_.epoch;
            link_.note_sender();
        }
        owes_ack_ = true;
        if (wants_report) return report_soon();
        need_timer();
    }
    [[gnu::always_inline]] void deliver(Bytes frame) noexcept {
        ++stream_->received;
        ++link_.counts.frames;
        link_.events.add(stream_, LinkEvent::Kind::frame, frame.size()).frame = frame.data();
    }
    void need_timer() noexcept {
        if (timer_ticks_ != 1) [[unlikely]]
            hasten_timer();
    }
    void schedule() noexcept {
        if (!Hook<Scheduled>::linked()) link_.scheduled.push_back(*this);
    }

    // With all that does not depend on the packet.
    [[gnu::always_inline]] void fill_header(Header& header, PacketType type) noexcept {
        owes_ack_ = false;
        header.key = peer_.key;
        header.slot = peer_.peer_slot;
        header.ack = receiver_.expected();
        header.frames = stream_->received;
        header.type = type;
        header.window = withholds_credits_ ? uint8_t{0} : link_.window;
    }
    Header header_for(PacketType type) noexcept {
        Header header{};
        fill_header(header, type);
        return header;
    }

    bool send_slow(ShortFrame& frame) noexcept;
    inline void transmit() noexcept;
    bool find_slot() noexcept;
    void send_report_and_probe() noexcept;
    void on_sequenced(const Header& header, Bytes payload) noexcept;
    void on_outcome(Receiver::Outcome outcome, const Receiver::Frame& frame) noexcept;
    void report_soon() noexcept;
    bool awaits_peer() const { return !sender_.is_drained() || awaits_report_; }
    unsigned most_silent_ticks() const;
    void await_caller(unsigned ticks) noexcept;
    void watch_peer(unsigned ticks) noexcept;
    void set_timer(unsigned ticks) noexcept;
    void hasten_timer() noexcept;
    void schedule_and_wake() noexcept;

    verbs::Handshake own_handshake(Bytes greeting, const verbs::Preamble& preamble) const;
    bool adopt_peer(const verbs::Handshake& handshake);
    void on_accepted(const verbs::CmEvent& event);
    void on_refused(const verbs::CmEvent& event);
    bool on_first_datagram(const ibv_wc& completion) noexcept;
    void free_call_slot() noexcept;
    void enter(State next) noexcept;
    void retire() noexcept;

    Shared& link_;
    Association& peer_;
    Sender sender_;
    Receiver receiver_;
    const Slot slot_;

    uint32_t acked_at_timer_;
    uint32_t answers_ = 0;
    uint16_t confirmed_ = 0; // frames for the next `confirmed` event
    uint16_t epoch_ = 0;     // the link's, when the peer last sent
    uint16_t idle_milliseconds_ = 0;
    uint16_t stalled_ticks_ = 0;
    uint16_t silent_ticks_ = 0;
    uint8_t timer_ticks_ = 0; // for which it is set, or 0
    uint8_t stretch_ = 1;
    State state_;
    bool heard_ = false;    // since the timer last ran
    bool blocked_ = false;  // a `writable` event is owed
    bool owes_ack_ = false; // which any datagram carries
    bool owes_report_ = false;
    bool owes_probe_ = false;
    bool awaits_report_ = false;
    bool withholds_credits_ = false;
    bool resolving_route_ = false;
    bool holds_call_slot_ = false;
    bool up_reported_;

    struct Setup {
        Address local;
        Address remote;
        verbs::Handshake own;
        verbs::Handshake peer;
        verbs::CmId id;
    };
    std::unique_ptr<Setup> setup_;
};

using DatagramHandle = std::unique_ptr<DatagramConnection, ConnectionCloser>;

} // namespace ibx::datagram
