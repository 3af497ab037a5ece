#pragma once

#include "link/verbs/credits.h"
#include "link/verbs/listener.h"
#include "link/verbs/resources.h"
#include "link/verbs/transfer_queue.h"

namespace ibx::verbs {

// One reliable queue pair. connection.cpp has its traffic, and connection_setup.cpp its start and end.
class VerbsConnection final : public Connection,
                              public Hook<Alive>,
                              public Hook<Alerted>,
                              public Hook<Waiting>,
                              public Hook<Restocking>,
                              public Hook<Lagging> {
public:
    VerbsConnection(Resources& link, const Address& local, const Address& remote);

    std::byte* reserve(size_t size) noexcept override;
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    bool drained() noexcept override;
    void close() noexcept override;
    Bytes greeting() const override { return answered_ ? peer_handshake_.greeting() : Bytes(); }
    Address local_address() const override { return local_; }
    std::string describe() const override;

    void wait_to_dial(Bytes greeting);
    void dial() noexcept;
    // Stops counting against the cap on connects in flight, if only the peer's side is awaited.
    void yield_dial_slot() noexcept;
    void accept(VerbsRequest& request, Bytes greeting); // throws Failure
    // The second half of a connect on InfiniBand and RoCE. Until then the peer can reach no memory here.
    void get_ready() noexcept;
    void on_cm_event(const CmEvent& event) noexcept;
    void on_queue_pair_event(ibv_event_type type) noexcept;

    // Handles the usual completion, a data frame that keeps the rules. Any other needs the next call.
    bool take_usual_completion(const ibv_wc& completion) noexcept {
        if (completion.status != IBV_WC_SUCCESS || is_send(completion)) return false;
        ReceiveBuffer& buffer = buffer_of(completion);
        const FrameHeader header = FrameHeader::load(buffer.data());
        if (!receiving_ || completion.byte_len < kFrameHeaderSize || header.type != FrameType::data ||
            !credits_.receive_data(header.credits)) {
            return false;
        }
        deliver(buffer, completion.byte_len);
        return true;
    }
    void on_other_completion(const ibv_wc& completion) noexcept;

    // Gives the events that are due and sends what has been waiting. It needs room in the batch.
    void attend() noexcept;
    void ring() noexcept;
    void restock() noexcept;
    void probe() noexcept;
    void hurry_transfers() noexcept;
    void withhold_credits(bool withhold) noexcept;
    void keep_alive() noexcept; // at each sweep

    // The first fault is the one reported. `down` follows from a later poll.
    [[gnu::cold]] void go_down(int code, const auto&... reason) noexcept {
        if (state_ >= State::failed) return;
        explain(code, reason...);
        enter_failed();
    }
    void report_down() noexcept;

private:
    // A connection that is `replied` has been accepted, and its queue pair is not ready yet.
    enum class State : uint8_t {
        undialled,
        dialling,
        replied,
        accepting,
        connected,
        failed,
        halted,
        down,
        closed
    };

    void explain(int code, const auto&... reason) noexcept {
        fault.set(code, reason..., link_.port_down ? "; the adapter's port is down" : "");
    }

    [[gnu::always_inline]] void deliver(ReceiveBuffer& buffer, uint32_t size) {
        link_.events.add(this, LinkEvent::Kind::frame, size - kFrameHeaderSize).frame =
            buffer.data() + kFrameHeaderSize;
        if (link_.strict) return restock_later(buffer);
        give_back_shared(buffer);
        credits_.release(1);
        if (credits_.noop_due() || blocked_) alert();
    }

    void give_back_shared(ReceiveBuffer& buffer) {
        if (link_.srq->give_back(buffer)) link_.agenda.before_poll = true;
    }

    void on_other_frame(ReceiveBuffer& buffer, uint32_t size) noexcept;
    void on_hello(const std::byte* body) noexcept;
    void on_error(const ibv_wc& completion) noexcept;
    void restock_later(ReceiveBuffer& buffer) noexcept;
    void discard(ReceiveBuffer& buffer) noexcept;
    void refuse_frame(const char* what) noexcept;

    std::byte* reserve_otherwise(size_t size) noexcept;
    void commit_otherwise(FrameFlags flags) noexcept;
    std::byte* add_frame(size_t size) noexcept;
    bool send_otherwise(ShortFrame& frame) noexcept;
    inline void make_lone(ShortFrame& frame) noexcept;
    bool may_ring_alone() const { return credits_.can_send() && !link_.agenda.doorbell_holder; }
    bool takes_lone_frame(size_t size) const { return sends_.takes_lone_frame(size) && may_ring_alone(); }
    bool takes_frame() const { return sending_ && credits_.can_send() && !transfers_.has_waiting(); }
    inline void take_doorbell() noexcept;
    inline void ring_or_hold(bool more) noexcept;
    void on_refused_post(int error) noexcept;
    inline bool has_waiting() const;
    void send_waiting() noexcept;
    void send_probe() noexcept;
    void watch_stream(bool advanced) noexcept;
    void add_link_frame() noexcept;
    void add_transfers() noexcept;
    void watch_for_lag() noexcept;
    void await_room(unsigned count) noexcept;
    bool find_room(unsigned count) noexcept;
    void starve(uint64_t& count) noexcept;
    bool report_finished() noexcept;
    void announce() noexcept;
    void alert() noexcept;

    void advance(const CmEvent& event);
    void create_queue_pair();
    rdma_conn_param offer(const Handshake& handshake) const;
    void adopt_terms(const CmEvent& event);
    bool move_queue_pair(ibv_qp_state state);
    bool ready_queue_pair();
    void stock_receives();
    bool is_soft_roce_on_cable() const;
    void on_reply(const CmEvent& event);
    void on_established();
    void on_rejected(const CmEvent& event);
    void free_dial_slot() noexcept;
    void enter(State next) noexcept;
    void enter_failed() noexcept;
    void halt() noexcept;
    void stop_queue_pair() noexcept;
    void destroy_queue_pair() noexcept;

    Resources& link_;
    ibv_qp* queue_pair_ = nullptr;
    Credits credits_;
    State state_ = State::undialled;
    bool sending_ = false;        // connected, and past the hello
    bool receiving_ = false;      // `up` is given, past the hello, and no frame has broken the rules
    bool blocked_ = false;        // a `writable` event is owed
    bool frame_in_chain_ = false; // between reserve() and commit()
    SendQueue sends_;
    TransferQueue transfers_;

    bool resolving_route_ = false;
    bool established_ = false;
    bool announced_ = false;
    bool request_open_ = false; // sent, and the connection manager has not said what became of it
    bool answered_ = false;     // the peer accepted or rejected
    bool awaits_hello_ = false;
    bool hello_due_ : 1 = false; // bits, so that one test covers the three
    bool probe_due_ : 1 = false;
    bool paused_ : 1 = false; // sends nothing until all that is signalled has completed
    bool distrusted_ = false;
    bool terminated_ = false; // iWARP's only sign that the peer refused a write
    unsigned silent_sweeps_ = 0;
    uint64_t retired_at_sweep_ = 0;

    Address local_;
    Address remote_;
    Handshake own_handshake_;
    Handshake peer_handshake_;
    PrivateReceives private_receives_;
    CmId id_;
    std::shared_ptr<ibv_qp> owned_queue_pair_;
};

} // namespace ibx::verbs
