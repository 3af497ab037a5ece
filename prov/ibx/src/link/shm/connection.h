#pragma once

#include "link/shm/advisor.h"
#include "link/shm/copier.h"
#include "link/shm/resources.h"
#include "support/countdown.h"

// One connection of the shm link: a shared segment with a lane each way, and the Unix socket that sets it up,
// wakes the peer and shows its death. Nothing that the peer writes to the segment is trusted. connection.cpp
// has its traffic and its end, connection_copying.cpp its long copies, and connection_setup.cpp its
// handshake.
namespace ibx::shm {

class ShmConnection final : public Connection,
                            public Hook<Polled>,
                            public Hook<Parked>,
                            public ControlChannel {
public:
    // `number` is its index in the link's table, which also picks its bit in the doorbell.
    ShmConnection(Resources& link, Side side, const Address& local, size_t number);

    // Sends the connect or the accept. Throws Failure.
    void begin(Socket socket, const Handshake& first);
    void go_down(int code, std::string_view reason) noexcept;

    std::byte* reserve(size_t size) noexcept override;
    void fill(std::byte* to, const std::byte* from, size_t size) noexcept override;
    void drain(std::byte* to, Bytes payload, size_t length) noexcept override;
    bool chooses_zero_copy(size_t length) noexcept override;
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    void watch_gpu_copy(Transfer& transfer, gpu::Copy& copy) noexcept override;
    bool drained() noexcept override { return true; }
    void close() noexcept override;
    Bytes greeting() const override { return greeting_; }
    Address local_address() const override { return local_; }
    std::string describe() const override;

    // Releases the frames of the last poll to the writer, and adds at most kEventsPerPoll events.
    [[gnu::always_inline]] LinkEvent* poll(LinkEvent* events) noexcept {
        const bool has_waited = !reader_.holds_frames();
        if (!has_waited) release_frames();
        if (needs_slow_poll_) [[unlikely]]
            return poll_slow(events);
        return take_frames(events, has_waited);
    }

    // Whether poll() would do nothing. Cheaper and less exact than has_work().
    bool quiet() const noexcept { return reader_.empty() && !reader_.holds_frames() && !needs_slow_poll_; }
    bool has_work() const noexcept;
    void on_socket_event() noexcept;
    void discard_wakeups() noexcept;
    void check_peer_process() noexcept;
    void trim() noexcept;

    // The peer rings the doorbell only for a parked connection. Any other must be polled.
    bool parked() const { return parked_; }
    void set_parked(bool parked) noexcept;

    // Called once a round. Gives the number of rounds in a row in which the connection has been idle.
    unsigned count_idle_round() noexcept;
    bool was_busy() const { return idle_rounds_ == 0; } // at the last call

private:
    enum class State : uint8_t {
        dialled,   // the connector awaits the accept
        accepted,  // the memory has yet to be asked for, or to come
        invited,   // the acceptor owes the memory
        withdrawn, // the acceptor owes a `ready`
        mapped,    // the connector owes its doorbell, or the acceptor awaits it
        open,
        draining, // still delivers the frames that have arrived
        failing,  // delivers no more frames
        down,
    };

    // ibx_proxyd's side, whose peer may be another user's process.
    bool in_daemon() const { return traits.kind == LinkKind::proxy && side_ == Side::acceptor; }

    [[gnu::always_inline]] LinkEvent* take_frames(LinkEvent* events, bool has_waited) noexcept {
        if (reader_.empty()) return events;
        // In ping-pong, take one frame only: checking the next slot would miss the cache and delay the reply.
        const size_t most = writer_.note_arrival() && has_waited ? 1 : kFramesPerPoll;
        constexpr size_t kBytesPerPoll = 64 << 10; // the writer refills these while the next are read
        const LinkEvent* const end = events + most;
        size_t bytes = 0;
        do {
            if (!reader_.take(events->frame, events->size, link_.batch.spare_for(events))) [[unlikely]]
                return on_non_frame_slot(events);
            events->connection = this;
            events->kind = LinkEvent::Kind::frame;
            bytes += events++->size;
        } while (events != end && bytes < kBytesPerPoll && !reader_.empty());
        return events;
    }

    void release_frames() noexcept {
        reader_.release();
        if (writer_.reader_state() == ReaderState::parked && reader_.writer_wants_room()) ring_peer();
    }

    LinkEvent* poll_slow(LinkEvent* events) noexcept;
    LinkEvent* on_non_frame_slot(LinkEvent* events) noexcept;
    LinkEvent* add(LinkEvent* events, LinkEvent::Kind kind) noexcept;
    std::byte* reserve_slow(size_t size) noexcept;
    bool refresh_writer() noexcept;
    void ring_peer() noexcept;
    void peer_left() noexcept;
    void end(State state, int code, std::string_view reason) noexcept;
    void disconnect() noexcept;
    void request_slow_poll() noexcept;
    void schedule() noexcept;

    Duration time_copy(auto copy) noexcept;
    void read_piece() noexcept;
    LinkEvent* advance_transfers(LinkEvent* events) noexcept;
    LinkEvent* take_gpu_copies(LinkEvent* events) noexcept;
    bool is_copying() const { return cma_.busy() || gpu_copies_.busy(); }
    void publish_advice() noexcept;

    // The handshake. All but the last of these throw Failure.
    bool receive_packets();
    bool handle_packet(ReceivedHandshake& packet);
    bool handle_connectors_packet(ReceivedHandshake& packet);
    void answer_peer();
    void send_memory();
    void send_doorbell();
    Handshake description(Handshake::Kind kind) const;
    void use_segment(Mapping segment, uint32_t bulk_bytes);
    void adopt_peer(ReceivedHandshake& peer);
    void enter_open();
    void fail_handshake(const std::exception& cause) noexcept;

    Mapping segment_;
    RingReader reader_;
    bool needs_slow_poll_ = true; // poll() has more to do than take frames
    bool parked_ = true;
    bool up_is_owed_ = false;
    State state_;
    RingWriter writer_;

    Resources& link_;
    Copier copier_;
    Advisor advisor_;
    uint8_t kernel_reads_ = 0;
    bool puts_off_reading_ = false; // for one poll
    CmaCopier cma_;
    GpuCopies gpu_copies_;
    pid_t peer_pid_ = 0; // stays 0 if the peer lies in another pid namespace
    Doorbell peer_doorbell_;
    uint32_t peer_last_sleep_ = 0;
    Doorbell::Bit peer_bit_{};
    uint16_t peer_window_ = 0;
    Side side_;
    size_t number_;
    uint32_t slots_at_last_round_ = 0;
    unsigned idle_rounds_ = 1;
    Address local_;
    std::vector<std::byte> greeting_;
    std::optional<Countdown> retrying_; // since the kernel first refused to pass its descriptors
};

} // namespace ibx::shm
