#include "link/rails/striper.h"

#include <rdma/fi_errno.h>

namespace ibx::rails {
namespace {

constexpr uint64_t kShortestPiece = 64 << 10;
constexpr unsigned kPiecesPerTransfer = 8; // so one lane can take a whole transfer at once
constexpr unsigned kMostPiecesOnALane = 64;
constexpr size_t kMostKeysOnALane = 4096;

// The state of a caller's transfer while the striper has it.
struct Job {
    uint64_t size;
    uint64_t cut = 0; // bytes that have been given to pieces, or had landed before
    unsigned pieces = 0;
    Piece* left_over = nullptr; // of a write that no lane can take, by their offsets
    std::optional<int> doubt;   // its next piece's Doubt::error_if_allowed
};
static_assert(sizeof(Job) <= sizeof(Transfer::link_state));

Job& job_of(Transfer& whole) { return *std::launder(reinterpret_cast<Job*>(whole.link_state)); }

void begin_job(Transfer& whole, uint64_t landed) {
    new (whole.link_state) Job{.size = whole.size(), .cut = landed};
    whole.error = 0;
}

// The remote fragment from that offset on.
Fragment remote_from(const Transfer& whole, uint64_t offset) {
    Fragment rest[kMaxFragments];
    return select_range({whole.remote, whole.remote_count}, offset, UINT64_MAX, rest).front();
}

Lane::Extras::Key remote_key_on(Lane& lane, const Fragment& remote) {
    if (lane.native_keys) return {KeyStatus::ok, remote.key};
    Lane::Extras& extras = lane.more();
    extras.keys_unused = {};
    if (const auto known = extras.keys.find(name_of(remote)); known != extras.keys.end())
        return known->second;
    if (extras.keys.size() == kMostKeysOnALane) extras.keys.clear();
    lane.queue(KeyNotice{.type = NoticeType::ask_key, .key = remote.key, .serial = remote.serial});
    return extras.keys[name_of(remote)];
}

// Gives the piece its fragments, with this side's keys on that rail.
bool describe_locally(Piece& piece, Adapters& adapters, const Rail& rail) {
    const Transfer& whole = *piece.whole;
    const std::span local =
        select_range({whole.local, whole.local_count}, piece.offset, piece.size, piece.local);
    piece.local_count = local.size();
    if (whole.bounced || rail.native) return true;
    return std::ranges::all_of(local, [&](Fragment& fragment) {
        const auto [status, key] = adapters.translate(Adapters::Side::local, fragment.key, rail.adapter());
        fragment.key = key;
        return status == KeyStatus::ok;
    });
}

void start_on(Shared& link, Lane& lane, Piece& piece, const Fragment& remote) {
    const Transfer& whole = *piece.whole;
    piece.direction = whole.direction;
    piece.bounced = whole.bounced;
    piece.once = whole.once;
    piece.tentative = piece.quiet = piece.more = false;
    // What follows the transfer may take another lane, and must not pass it.
    piece.visible = whole.direction == Transfer::Direction::write;
    piece.remote_count = 1;
    piece.remote[0] = remote;
    lane.extras->pieces.move_to_back(piece);
    ++lane.extras->piece_count;
    lane.extras->piece_bytes += piece.size;
    ++link.pieces_in_flight;
    link.poll_all_soon();
    lane.qp->start(piece);
}

// The question is about the whole transfer, and is put again if the carrier changes.
void ask_for_access(Shared& link, Lane& carrier, Piece& piece) {
    if (piece.doubt->asked_on == carrier.number) return;
    const Transfer& whole = *piece.whole;
    AccessQuestion question{.writes = whole.direction == Transfer::Direction::write,
                            .count = whole.remote_count,
                            .number = ++link.last_question};
    std::copy_n(whole.remote, whole.remote_count, question.ranges);
    if (!carrier.qp->send_notice(bytes_of(question))) return;
    piece.doubt->question = question.number;
    piece.doubt->asked_on = carrier.number;
}

// Leaves in a write only the ranges that have not landed. False if they take too many fragments.
bool cut_down_to_rest(Transfer& whole) {
    const Job& job = job_of(whole);
    const auto cut_down = [&](Fragment* fragments, uint8_t& count) {
        Fragment all[kMaxFragments], part[kMaxFragments];
        const std::span old(all, std::copy_n(fragments, std::exchange(count, 0), all));
        const auto keep = [&](uint64_t offset, uint64_t size) {
            for (const Fragment& next : select_range(old, offset, size, part)) {
                Fragment* const last = count > 0 ? &fragments[count - 1] : nullptr;
                if (last && last->address + last->length == next.address && name_of(*last) == name_of(next)) {
                    last->length += next.length;
                } else {
                    if (count == kMaxFragments) return false;
                    fragments[count++] = next;
                }
            }
            return true;
        };
        for (const Piece* piece = job.left_over; piece; piece = piece->next_left_over) {
            if (!keep(piece->offset, piece->size)) return false;
        }
        return keep(job.cut, job.size - job.cut);
    };
    return cut_down(whole.local, whole.local_count) && cut_down(whole.remote, whole.remote_count);
}

void drop_left_over(Shared& link, Transfer& whole) {
    for (Piece*& first = job_of(whole).left_over; first;)
        link.pieces.give_back(*std::exchange(first, first->next_left_over));
}

void abandon_piece(Shared& link, Piece& piece) {
    drop_left_over(link, *piece.whole);
    link.pieces.give_back(piece);
}

Piece* take_off_lane(Shared& link, Lane& lane, const Transfer& transfer) {
    if (!lane.extras) return nullptr;
    for (Piece& piece : lane.extras->pieces) {
        if (&piece != &transfer) continue;
        piece.Hook<OnLane>::unlink();
        --lane.extras->piece_count;
        lane.extras->piece_bytes -= piece.size;
        --link.pieces_in_flight;
        return &piece;
    }
    return nullptr;
}

} // namespace

void Striper::add(Transfer& transfer) noexcept {
    begin_job(transfer, 0);
    whole_.push_back(transfer);
}

void Striper::pump(Shared& link, const Lanes& lanes) noexcept try {
    for (;;) {
        while (!unplaced_.empty()) {
            if (!place(link, lanes, unplaced_.front())) return;
        }
        if (whole_.empty()) break;
        Piece& piece = link.pieces.take();
        Job& job = job_of(whole_.front());
        piece.whole = &whole_.front();
        piece.offset = job.cut;
        piece.striped = job.size >= kShortestStriped && (lanes.stripes & lanes.carrier.route->bit);
        piece.refused_key.reset();
        piece.doubt.reset();
        if (const std::optional<int> error = std::exchange(job.doubt, {})) piece.doubt = Doubt{*error};
        // A piece has one remote key.
        piece.size = remote_from(*piece.whole, job.cut).length;
        if (piece.striped)
            piece.size =
                std::min(piece.size, std::max((job.size - 1) / kPiecesPerTransfer + 1, kShortestPiece));
        ++job.pieces;
        job.cut += piece.size;
        if (job.cut == job.size) whole_.pop_front();
        unplaced_.push_back(piece);
    }
    refused_ = 0;
} catch (const std::bad_alloc&) { // the channel's next tick tries again
}

// False if the piece has to wait.
bool Striper::place(Shared& link, const Lanes& lanes, Piece& piece) {
    const auto ends = [&](int error) {
        end_piece(link, piece, error);
        return true;
    };
    if (piece.whole->error) return ends(piece.whole->error);
    if (piece.whole->tentative && piece.offset == 0 && name_of(piece.whole->remote[0]) == refused_)
        return ends(FI_EACCES);
    if (piece.doubt) {
        ask_for_access(link, lanes.carrier, piece);
        return false;
    }
    Fragment remote = remote_from(*piece.whole, piece.offset);
    remote.length = piece.size;

    // A lane that is not ready yet would come too late if the others took all that they could.
    bool any_late = piece.striped && lanes.more_coming;
    bool worth_waiting = false;
    std::array<std::pair<double, Lane*>, kMostRails + 1> able;
    size_t count = 0;
    for (Lane& lane : lanes.all) {
        const bool is_stripe =
            piece.striped && (lanes.stripes & lane.route->bit) && lane.is_ready() && lane.is_healthy();
        if ((!is_stripe && &lane != &lanes.carrier) || lane.is_datagram || count == able.size()) continue;
        const auto [status, key] = remote_key_on(lane, remote);
        if (status == KeyStatus::unknown || (status == KeyStatus::ok && key == piece.refused_key))
            return ends(FI_EACCES);
        any_late |= status == KeyStatus::asked;
        worth_waiting |= status == KeyStatus::asked;
        if (status == KeyStatus::ok)
            able[count++] = {double(lane.more().piece_bytes + piece.size) / lane.route->gigabits(), &lane};
    }

    const unsigned most = !piece.striped ? kMostPiecesOnALane : kPiecesPerTransfer / (any_late ? 2 : 1);
    for (std::span left(able.data(), count); !left.empty(); left = left.subspan(1)) {
        std::iter_swap(left.begin(), std::ranges::min_element(left, {}, &std::pair<double, Lane*>::first));
        Lane& lane = *left.front().second;
        if (lane.extras->piece_count >= most) {
            worth_waiting = true;
        } else if (describe_locally(piece, *link.adapters, lane.rail())) {
            remote.key = remote_key_on(lane, remote).key;
            start_on(link, lane, piece, remote);
            return true;
        }
    }
    if (worth_waiting) return false;
    return ends(FI_EOPNOTSUPP);
}

// After an error no more pieces are cut, and the transfer ends with the last that is out.
void Striper::end_piece(Shared& link, Piece& piece, int error) noexcept {
    Transfer& whole = *piece.whole;
    Job& job = job_of(whole);
    piece.Hook<OnLane>::unlink();
    if (error == FI_EOPNOTSUPP && whole.once) {
        Piece** place = &job.left_over;
        while (*place && (*place)->offset < piece.offset) place = &(*place)->next_left_over;
        piece.next_left_over = std::exchange(*place, &piece);
    } else {
        link.pieces.give_back(piece);
    }
    if (error && (!whole.error || whole.error == FI_EOPNOTSUPP)) {
        whole.error = error;
        whole.unlink();
    }
    if (--job.pieces > 0 || (job.cut < job.size && !whole.error)) return;
    if (whole.error == FI_EOPNOTSUPP && whole.once && !cut_down_to_rest(whole)) whole.error = FI_EIO;
    drop_left_over(link, whole);
    finished_.push_back(whole);
}

bool Striper::on_transferred(Shared& link, Lane& lane, Transfer& transfer) noexcept {
    Piece* piece = take_off_lane(link, lane, transfer);
    if (!piece) return false;
    const bool is_tentative = piece->whole->tentative;
    if (piece->error == FI_EACCES && is_tentative) refused_ = name_of(piece->whole->remote[0]);
    // The key that this side had kept may have been for an earlier region of the same name, so it asks once
    // more. On iWARP a refusal does not show that nothing landed.
    const bool may_retry = piece->error == FI_EACCES && !lane.native_keys && !piece->refused_key &&
                           !is_tentative && !(piece->once && lane.rail().adapter().is_iwarp());
    if (may_retry) {
        piece->refused_key = piece->remote[0].key;
        unplaced_.push_back(*piece);
    } else {
        end_piece(link, *piece, piece->error);
    }
    return true;
}

// A read and a rendezvous's write start again, as both sides still hold their buffers. A later write may have
// passed the read, as on one queue pair; a caller that needs the order waits for the read's event. The newest
// comes first here, so that each can go to the front.
size_t Striper::recover(Shared& link, Lane& lane, verbs::Arrivals at_peer) noexcept {
    verbs::Stranded& stranded = lane.extras->stranded;
    size_t repeated = 0;
    while (Transfer* transfer = stranded.transfers.last()) {
        transfer->unlink();
        const bool is_proved = transfer->tentative && transfer->trailer == Transfer::Trailer::arrived;
        const std::optional<uint64_t> known = is_proved        ? transfer->size()
                                              : transfer->once ? stranded.landed(*transfer, at_peer)
                                                               : 0;
        const uint64_t landed = known.value_or(0);
        const bool is_refused = transfer->error == FI_EACCES && landed < transfer->size();
        if (is_refused) refused_ = name_of(transfer->remote[0]);
        const int error = is_refused ? FI_EACCES : known ? 0 : FI_ECONNABORTED;
        const bool goes_again = !error && landed < transfer->size();
        const bool in_doubt = stranded.may_be_refused(*transfer);
        const bool ends = !goes_again && !in_doubt;
        repeated += goes_again;
        if (Piece* piece = take_off_lane(link, lane, *transfer)) {
            piece->offset += landed;
            piece->size -= landed;
            if (in_doubt) piece->doubt = Doubt{error};
            unplaced_.push_front(*piece);
            if (ends) end_piece(link, *piece, error);
        } else {
            begin_job(*transfer, landed);
            if (in_doubt) job_of(*transfer).doubt = error;
            if (ends) transfer->error = error;
            (ends ? finished_ : whole_).push_front(*transfer);
        }
    }
    return repeated;
}

void Striper::on_access_answer(Shared& link, const AccessAnswer& answer) noexcept {
    for (Piece& piece : unplaced_) {
        if (!piece.doubt || !piece.doubt->asked_on || piece.doubt->question != answer.number) continue;
        const int error = answer.allowed ? piece.doubt->error_if_allowed : FI_EACCES;
        piece.doubt.reset();
        if (error) end_piece(link, piece, error);
        return;
    }
}

void Striper::abandon(Shared& link, Lane& lane) noexcept {
    if (!lane.extras) return;
    for (Transfer& transfer : lane.extras->stranded.transfers) transfer.unlink();
    for (const Piece& piece : lane.extras->pieces) abandon_piece(link, *take_off_lane(link, lane, piece));
}

void Striper::abandon(Shared& link) noexcept {
    while (!unplaced_.empty()) abandon_piece(link, unplaced_.pop_front());
    for (auto* list : {&whole_, &finished_}) {
        while (!list->empty()) list->pop_front();
    }
}

} // namespace ibx::rails
