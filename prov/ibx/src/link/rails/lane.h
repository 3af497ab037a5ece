#pragma once

#include "link/rails/remote_host.h"
#include "support/pool.h"

// One queue pair of a channel, or one connection on datagrams. A lane that has broken stays, with neither,
// until both sides have each other's fence.
namespace ibx::rails {

class Channel;
struct OnLane;

// iWARP may show the peer's refusal of a transfer only as a broken queue pair. So a transfer that was under
// way there waits until the peer has said whether it allows it.
struct Doubt {
    int error_if_allowed; // 0 if it can go again
    uint32_t question = 0;
    std::optional<LaneNumber> asked_on;
};

// A part of a caller's transfer, with the keys of the lane that it is on.
struct Piece : Transfer, Pooled, Hook<OnLane> {
    Transfer* whole;
    uint64_t offset;
    uint64_t size;
    bool striped;
    std::optional<uint32_t> refused_key;
    std::optional<Doubt> doubt;
    Piece* next_left_over;
};

// Of a Fragment or a KeyNotice: what tells its registration from all others of the peer's.
uint64_t name_of(const auto& remote) { return uint64_t{remote.serial} << 32 | remote.key; }

struct Lane final : QpOwner, Hook<> {
    // What only a busy or a broken lane needs.
    struct Extras {
        struct Key {
            KeyStatus status = KeyStatus::asked;
            uint32_t key = 0;
        };

        std::vector<Notice> outbox;
        std::unordered_map<uint64_t, Key> keys; // the peer's on this lane, by name_of()
        Duration keys_unused{};
        List<Piece, OnLane> pieces;
        unsigned piece_count = 0;
        uint64_t piece_bytes = 0;

        verbs::Stranded stranded;
        verbs::Arrivals arrivals; // from the peer
        std::optional<Fence> peer_fence;
        bool fence_sent = false;
        bool settled = false; // what it left unfinished has been taken up again
    };

    Lane(Route& on, LaneNumber its_number) : route(&on), number(its_number) {}

    // Throws bad_alloc.
    Extras& more() {
        if (!extras) extras = std::make_unique<Extras>();
        return *extras;
    }
    void queue(const auto& notice) { more().outbox.push_back(std::bit_cast<Notice>(notice)); }

    Rail& rail() const { return route->rail; }
    // Null on datagrams, and once it has broken.
    verbs::VerbsConnection* rc() const {
        return is_datagram ? nullptr : static_cast<verbs::VerbsConnection*>(qp.get());
    }
    datagram::DatagramConnection* datagrams() const {
        return is_datagram ? static_cast<datagram::DatagramConnection*>(qp.get()) : nullptr;
    }
    bool is_broken() const { return !qp; }
    bool is_up() const { return up && qp && !qp->has_failed(); }
    bool is_healthy() const { return is_up() && !suspect && !retiring; }
    // A frame has gone ahead of any transfer, which VerbsConnection::arrivals() relies on.
    bool is_ready() const { return is_up() && !owes_ports; }

    void on_event(const LinkEvent& event) noexcept override;

    verbs::LaneHandle qp;
    Route* route;
    std::unique_ptr<Extras> extras;
    LaneNumber number;
    uint32_t awaited_after = 0; // as VerbsConnection's at the last look
    std::chrono::duration<uint32_t, std::milli> stalled{};
    bool is_datagram : 1 = false;
    bool up : 1 = false;
    bool awaits_answer : 1 = false;
    bool suspect : 1 = false;     // its port is down, or its route is silent
    bool cut : 1 = false;         // it broke for that reason
    bool native_keys : 1 = false; // at the peer's end
    bool owes_ports : 1 = false;
    bool owes_synced : 1 = false;
    bool said_spare : 1 = false;
    bool judged : 1 = false;   // as a suspect, since the last tick
    bool retiring : 1 = false; // it takes nothing new, and is closed when all that it took has arrived
    bool owes_retire : 1 = false;
    bool said_retired : 1 = false;
    bool heard_retired : 1 = false;
};

} // namespace ibx::rails
