#pragma once

#include "link/verbs/credits.h"
#include "link/verbs/lane_connection.h"
#include "link/verbs/listener.h"
#include "link/verbs/resources.h"

// One RC queue pair (QP) to one peer, with its rdma_cm id, credits, send slots and transfers. It delivers
// frames in order, and checks all that the peer sends. connection.cpp has its traffic, and
// connection_setup.cpp its start and end.
namespace ibx::verbs {

ConnectionTraits traits_on(bool iwarp);

class VerbsConnection final : public LaneConnection,
                              public Hook<Alive>,
                              public Hook<Scheduled>,
                              public Hook<Waiting>,
                              public Hook<Reposting>,
                              public Hook<Unsignalled> {
public:
    VerbsConnection(Resources& link, const Address& local, const Address& remote);

    std::byte* reserve(size_t size) noexcept override;
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    bool resumes_writes() noexcept override;
    bool drained() noexcept override;
    void close() noexcept override;
    Bytes greeting() const override { return answered_ ? peer_handshake().greeting() : Bytes(); }
    Address local_address() const override { return setup_->local; }
    std::string describe() const override;

    bool send_notice(Bytes notice) noexcept override;
    void withhold_credits(bool withhold) noexcept override;
    unsigned peer_window() const override { return credits_.peer_window(); }
    const Handshake& peer_handshake() const override { return setup_->peer; }
    void forget_setup() override {
        if (established_) setup_.reset();
    }
    bool awaits_turn() const override { return state_ == State::undialled; }
    bool awaits_turn_or_route() const override {
        return state_ == State::undialled || resolving_route_ || (id_ && id_->is_held_by_peer());
    }
    void probe() noexcept override;
    std::optional<uint64_t> awaited_after() const override {
        return sends_.delivered() ? std::nullopt : std::optional(sends_.last_delivered());
    }
    void break_off(int code, const char* reason) noexcept override { go_down(code, reason); }
    bool has_failed() const override { return state_ >= State::failed; }
    Arrivals arrivals() const noexcept override;

    // send() in two steps, for a caller that has it inlined.
    bool takes_at_once(const ShortFrame& frame) const {
        return takes_single_frame(kFrameHeaderSize + frame.size);
    }
    [[gnu::always_inline]] void send_at_once(ShortFrame& frame, auto before_posting) noexcept {
        const Bytes whole = make_single_frame(frame);
        before_posting();
        if (const int error = sends_.post_single_frame(qp_, whole)) on_post_error(error);
    }

    // Whether the driver's PSN says how far the peer's writes have come. The peer's is taken to be like it.
    bool counts_packets() const noexcept { return packets_received().value_or(0) != 0; }
    bool has_write_in_flight() const { return transfers_.has_write_in_flight(); } // of one that is `once`
    bool has_writes() const { return has_write_in_flight() || transfers_.has_waiting(); } // or may have
    bool has_transfers() const { return transfers_.has_waiting() || transfers_.has_started(); }
    void strand(Stranded& stranded) { transfers_.strand(stranded); } // after `down`

    void queue_connect(Bytes greeting, const Preamble& preamble);
    void start_connect() noexcept;
    // Stops counting against the cap on connects in flight, unless it is waiting for a route.
    void yield_connect_slot() noexcept;
    void accept(VerbsRequest& request, Bytes greeting, const Preamble& preamble); // throws Failure
    // Moves the QP to RTS, which ends a connect on InfiniBand and RoCE. Until then the peer can reach no
    // memory here.
    void finish_connect() noexcept;
    void on_cm_event(const CmEvent& event) noexcept;
    void on_qp_event(ibv_event_type type) noexcept;

    // The fast path, for a valid data frame. If it gives false, the completion goes to on_other_completion().
    [[gnu::always_inline]] bool take_data_frame(const ibv_wc& completion) noexcept {
        if (completion.status != IBV_WC_SUCCESS || is_send(completion)) return false;
        ReceiveBuffer& buffer = buffer_of(completion);
        const FrameHeader header = FrameHeader::load(buffer.data());
        if (!receiving_ || completion.byte_len < kFrameHeaderSize || header.type != FrameType::data ||
            !credits_.receive_data(header.credits)) {
            return false;
        }
        deliver(buffer, completion.byte_len, header.ack);
        return true;
    }
    void on_other_completion(const ibv_wc& completion) noexcept;

    // Gives the events that are due and sends what has been waiting. It needs room in the batch.
    void progress() noexcept;
    void ring() noexcept;
    void repost_receives() noexcept;
    void flush_transfers() noexcept;
    void keep_alive() noexcept; // at each sweep

    // The first fault is the one reported. `down` follows from a later poll.
    [[gnu::cold]] void go_down(int code, const auto&... reason) noexcept {
        if (state_ >= State::failed) return;
        set_fault(code, reason...);
        enter_failed();
    }
    void report_down() noexcept;

    // These are for a closed connection in the list `draining`.
    uint32_t draining_qp() const { return owned_qp_->qp_num; }
    bool has_drained_too_long() { return ++silent_sweeps_ >= link_.timeouts.drain_sweeps; } // at each sweep
    void destroy_qp() noexcept;

private:
    // States only advance. The state dump prints these names.
    enum class State : uint8_t {
        undialled, // waits for its turn to connect
        dialling,  // resolves the address and the route, or awaits the peer's answer
        replied,   // the peer has accepted, and the QP is still in INIT
        accepting, // this side has accepted, and awaits ESTABLISHED or the hello
        connected,
        failed, // has a fault, and its QP may still run
        halted, // its QP is in ERR, and its last completions are being handled
        down,   // `down` has been reported
        closed  // the owner has let go
    };

    void set_fault(int code, const auto&... reason) noexcept {
        fault.set(code, reason..., link_.port_down ? "; the adapter's port is down" : "");
    }

    [[gnu::always_inline]] void deliver(ReceiveBuffer& buffer, uint32_t size, uint32_t ack) {
        ++stream_->received;
        stream_->acked = ack;
        report_frame(stream_, LinkEvent::Kind::frame, buffer, size);
    }

    [[gnu::always_inline]] void report_frame(Connection* of, LinkEvent::Kind kind, ReceiveBuffer& buffer,
                                             uint32_t size) {
        link_.events.add(of, kind, size - kFrameHeaderSize).frame = buffer.data() + kFrameHeaderSize;
        if (link_.strict) return repost_later(buffer);
        link_.give_back_shared(buffer);
        credits_.release(1);
        if (credits_.noop_due() || blocked_) schedule();
    }

    void on_other_frame(ReceiveBuffer& buffer, uint32_t size) noexcept;
    void on_hello(const std::byte* body) noexcept;
    void on_error(const ibv_wc& completion) noexcept;
    void repost_later(ReceiveBuffer& buffer) noexcept;
    void discard(ReceiveBuffer& buffer) noexcept;
    void on_protocol_error(const char* what) noexcept;

    std::byte* reserve_slow(size_t size) noexcept;
    void commit_slow(FrameFlags flags) noexcept;
    std::byte* add_frame(size_t size) noexcept;
    bool send_slow(ShortFrame& frame) noexcept;
    void put_data_header(std::byte* frame) {
        FrameHeader{FrameType::data, credits_.send_data(), stream_->received}.store(frame);
    }
    Bytes make_single_frame(ShortFrame& frame) noexcept {
        static_assert(sizeof frame.headroom == kFrameHeaderSize);
        const std::span whole(reinterpret_cast<std::byte*>(&frame), kFrameHeaderSize + frame.size);
        put_data_header(whole.data());
        return whole;
    }
    bool may_post_single() const { return credits_.can_send() && !link_.work.doorbell_holder; }
    bool takes_single_frame(size_t size) const {
        return sends_.takes_single_frame(size) && may_post_single();
    }
    bool takes_frame() const { return sending_ && credits_.can_send() && !transfers_.has_waiting(); }
    inline void take_doorbell() noexcept;
    inline void ring_or_hold(bool more) noexcept;
    void on_post_error(int error) noexcept;
    inline bool has_waiting() const;
    void send_waiting() noexcept;
    void send_probe() noexcept;
    void keep_alive_iwarp(bool advanced) noexcept;
    void add_link_frame() noexcept;
    void add_transfers(bool only_one = false) noexcept;
    void note_unsignalled_transfer() noexcept;
    void await_room(unsigned count) noexcept;
    void ask_for_completion() noexcept;
    bool find_room(unsigned count) noexcept;
    void wait_for_shared(uint64_t& count) noexcept;
    bool report_finished() noexcept;
    void report_up() noexcept;
    void schedule() noexcept;

    std::optional<uint32_t> packets_received() const noexcept;
    void create_qp();
    rdma_conn_param conn_param(const Handshake& handshake) const;
    void adopt_peer_limits(const CmEvent& event);
    bool modify_qp(ibv_qp_state state);
    bool move_qp_to_rts();
    void post_receives();
    void on_reply(const CmEvent& event);
    void on_established();
    void on_rejected(const CmEvent& event);
    void free_connect_slot() noexcept;
    void enter(State next) noexcept;
    void enter_failed() noexcept;
    void halt() noexcept;
    void stop_qp() noexcept;
    void let_go_of_qp(bool had_stopped) noexcept;

    Resources& link_;
    ibv_qp* qp_ = nullptr;
    Credits credits_;
    State state_ = State::undialled;
    bool sending_ = false;        // connected, and past the hello
    bool receiving_ = false;      // `up` is given, past the first frame, and no frame has broken the rules
    bool blocked_ = false;        // a `writable` event is owed
    bool frame_in_chain_ = false; // between reserve() and commit()
    SendQueue sends_;
    TransferQueue transfers_;

    bool resolving_route_ = false;
    bool established_ = false;
    bool up_reported_ = false;
    bool request_open_ = false; // a connect request is sent, and rdma_cm has reported no outcome
    bool answered_ = false;     // the peer accepted or rejected
    bool awaits_hello_ = false;
    bool hello_due_ : 1 = false; // these three are bits, so that one instruction tests them all
    bool probe_due_ : 1 = false;
    bool paused_ : 1 = false;   // sends nothing until all that is signalled has completed
    bool drops_frames_ = false; // the peer has broken a rule, or `down` has been reported
    bool heard_ = false;        // a frame has come
    bool times_out_itself_ : 1 =
        false; // the adapter would not, and the peer never makes it wait with RNR NAKs
    bool awaits_last_wqe_ : 1 = false; // the QP may hold a shared buffer
    unsigned silent_sweeps_ = 0;
    uint32_t first_psn_ = 0; // of the peer's packets
    uint64_t retired_at_sweep_ = 0;

    struct Setup {
        Address local;
        Address remote;
        Handshake own;
        Handshake peer;
    };
    std::unique_ptr<Setup> setup_;
    std::unique_ptr<PrivateReceives> private_receives_; // only in strict mode
    CmId id_;
    std::shared_ptr<ibv_qp> owned_qp_;
};

} // namespace ibx::verbs
