#pragma once

#include "link/shm/copier.h"
#include "link/shm/direct_copier.h"
#include "link/shm/handshake.h"
#include "link/shm/ring.h"

namespace ibx::shm {

class ShmLink;
struct InGroup;
struct Polled;

constexpr size_t kFramesPerPoll = 32;
constexpr size_t kEventsPerPoll = kFramesPerPoll + DirectCopier::kMostPerPiece + 3; // of one connection

// What one poll of the link gives.
struct Batch {
    static constexpr size_t kMostEvents = 2 * kEventsPerPoll;

    JoinedFrame& spare_for(const LinkEvent* event) { return spares[event - events.data()]; }

    std::array<LinkEvent, kMostEvents> events;
    std::array<JoinedFrame, kMostEvents> spares;
};

// One pair of lanes, with the socket that set it up, wakes it and shows the peer's end.
class ShmConnection final : public Connection, public Hook<InGroup>, public Hook<Polled> {
public:
    ShmConnection(ShmLink& link, Side side, Mapping segment, const Address& local, uint8_t group);
    ~ShmConnection();

    // Setting up. The first two throw Failure.
    void attach(Socket socket);
    void come_up(ReceivedHandshake& peer);
    void break_off(int code, std::string_view reason) noexcept;

    std::byte* reserve(size_t size) noexcept override;
    void fill(std::byte* to, const std::byte* from, size_t size) noexcept override {
        // Where the long messages go directly, the rest are too short to gain by bypassing the cache.
        if (traits.direct_limit == 0) return Connection::fill(to, from, size);
        copier_.copy(to, from, size);
    }
    void commit(FrameFlags flags) noexcept override;
    bool send(ShortFrame& frame) noexcept override;
    void start(Transfer& transfer) noexcept override;
    bool drained() noexcept override { return true; }
    void close() noexcept override;
    Bytes greeting() const override { return greeting_; }
    Address local_address() const override { return local_; }
    std::string describe() const override;

    // Takes back the last frames and adds at most kEventsPerPoll events.
    [[gnu::always_inline]] LinkEvent* poll(LinkEvent* events) noexcept {
        const bool has_waited = !reader_.holds_frames();
        if (!has_waited) release_frames();
        if (has_chores_) [[unlikely]]
            return poll_with_chores(events);
        return take_frames(events, has_waited);
    }

    // Whether poll() would do nothing. Cheaper and less exact than has_work().
    bool quiet() const noexcept { return reader_.empty() && !reader_.holds_frames() && !has_chores_; }
    bool has_work() const noexcept;
    void on_socket_event() noexcept;
    void trim() noexcept;

    // The peer rings the doorbell only for a parked connection. Any other must be polled.
    bool parked() const { return parked_; }
    void set_parked(bool parked) noexcept;

    // How many calls in a row have found that nothing happened since the one before.
    unsigned count_idle_round() noexcept;

    const Socket& socket() const { return socket_; }
    uint8_t group() const { return group_; }

private:
    // `draining` still delivers the frames that have arrived, and `failing` does not.
    enum class State : uint8_t { dialled, open, draining, failing, down };

    [[gnu::always_inline]] LinkEvent* take_frames(LinkEvent* events, bool has_waited) noexcept {
        if (reader_.empty()) return events;
        // After a wait in a dialogue, a look at the next slot only delays the answer.
        const size_t most = writer_.note_arrival() && has_waited ? 1 : kFramesPerPoll;
        constexpr size_t kBytesPerPoll = 64 << 10; // the writer refills these while the next are read
        const LinkEvent* const end = events + most;
        size_t bytes = 0;
        do {
            if (!reader_.take(events->frame, events->size, batch_.spare_for(events))) [[unlikely]]
                return report_corruption(events);
            events->connection = this;
            events->kind = LinkEvent::Kind::frame;
            bytes += events++->size;
        } while (events != end && bytes < kBytesPerPoll && !reader_.empty());
        return events;
    }

    void release_frames() noexcept {
        reader_.release();
        if (writer_.reader_attention() == Attention::parked && reader_.writer_wants_room()) ring_peer();
    }

    LinkEvent* poll_with_chores(LinkEvent* events) noexcept;
    LinkEvent* report_corruption(LinkEvent* events) noexcept;
    LinkEvent* advance_transfers(LinkEvent* events) noexcept;
    LinkEvent* add(LinkEvent* events, LinkEvent::Kind kind) noexcept;
    std::byte* reserve_slowly(size_t size) noexcept;
    bool refresh_writer() noexcept;
    void ring_peer() noexcept;
    void choose_limits();
    void hear_reply();
    void peer_left() noexcept;
    void end(State state, int code, std::string_view reason) noexcept;
    void disconnect() noexcept;
    void add_chore() noexcept;

    Mapping segment_;
    RingReader reader_;
    bool has_chores_ = true; // poll() has more to do than take frames
    bool parked_ = true;
    bool up_is_owed_ = false;
    State state_ = State::dialled;
    RingWriter writer_;

    ShmLink& link_;
    Batch& batch_;
    Copier copier_;
    Socket socket_;
    DirectCopier direct_;
    UniqueFd peer_process_;
    Doorbell peer_doorbell_;
    uint32_t peer_last_sleep_ = 0;
    uint8_t peer_group_ = 0;
    uint8_t group_;
    uint32_t slots_at_last_round_ = 0;
    unsigned idle_rounds_ = 0;
    Address local_;
    std::vector<std::byte> greeting_;
};

} // namespace ibx::shm
