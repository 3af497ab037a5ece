#pragma once

#include "link/rails/shared.h"

// A channel's transfers that cannot go straight to one queue pair: those that are striped, that need other
// keys, or that a broken lane left unfinished. It cuts them into pieces, in order, and gives each piece to
// the lane that would finish it first. A lane gets more only as its pieces end, so its share follows its real
// speed.
namespace ibx::rails {

class Striper {
public:
    static constexpr uint64_t kShortestStriped = 256 << 10;

    // Where pieces may go now.
    struct Lanes {
        const List<Lane>& all;
        Lane& carrier;
        RouteSet stripes;
        bool more_coming; // a further lane is being dialled
    };

    void add(Transfer& transfer) noexcept;
    bool has_waiting() const { return !whole_.empty() || !unplaced_.empty(); }
    bool has_finished() const { return !finished_.empty(); }
    Transfer& take_finished() { return finished_.pop_front(); }

    // Starts all that can start. It may queue notices on the lanes. Without memory it stops early.
    void pump(Shared& link, const Lanes& lanes) noexcept;
    // False if the transfer is no piece, but the caller's own.
    bool on_transferred(Shared& link, Lane& lane, Transfer& transfer) noexcept;
    // Takes up what a broken lane left, from where the peer's fence shows that it stopped. Says how many
    // transfers go again.
    size_t recover(Shared& link, Lane& lane, verbs::Arrivals at_peer) noexcept;
    void on_access_answer(Shared& link, const AccessAnswer& answer) noexcept;

    // These let go of the caller's transfers.
    static void abandon(Shared& link, Lane& lane) noexcept;
    void abandon(Shared& link) noexcept;

private:
    bool place(Shared& link, const Lanes& lanes, Piece& piece);
    void end_piece(Shared& link, Piece& piece, int error) noexcept;

    List<Transfer, Transfer> whole_; // with bytes that no piece has yet
    List<Piece, OnLane> unplaced_;
    List<Transfer, Transfer> finished_;
    // The name_of() a tentative transfer that the peer has refused, until all that waits has been placed.
    // Each further try with it would break another queue pair.
    uint64_t refused_ = 0;
};

} // namespace ibx::rails
