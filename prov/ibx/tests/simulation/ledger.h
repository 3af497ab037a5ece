// What the whole-system simulation knows must be true of each operation.
#pragma once

#include <map>
#include <set>

#include "simulation/stage.h"

namespace ibx::simulation {

struct Record {
    enum class Kind { send, receive, write, read, add };

    Kind kind;
    size_t owner;       // members are numbered
    size_t incarnation; // of the owner
    size_t peer;        // kAnyMember for an undirected receive
    Buffer local;
    Buffer remote;      // where a write goes, or a read comes from
    uint64_t flags = 0; // FI_INJECT promises no completion
    uint64_t number = 0;
    bool ended = false;
    bool failed = false;
    bool cancelled = false;
    bool delivered = false;        // a send was matched, or the target of a write has seen all its data
    bool reported = false;         // the target of a write has had its CQ data
    bool failed_a_receive = false; // of a send: it was lost, and the receive that matched it said so
    uint64_t opened_at = 0;        // by the ledger's count of entries
    uint64_t delivered_at = 0;
    size_t reused = 0; // bytes of a receive's or a read's buffer that were blanked when it ended
};

constexpr size_t kAnyMember = ~size_t{0};

// Checks that each operation ends once, that messages arrive once, intact and in order, and that errors come
// only where a fault explains them. A message may be lost only if both sides are told. Memory is reused as
// soon as its data has arrived, so that whatever lands late or twice shows. It throws when something is not
// so.
class Ledger {
public:
    // `serves_writes`: some go through the target's software. `orders_writes`: they must land in their order.
    Ledger(bool serves_writes, bool orders_writes)
        : serves_writes_(serves_writes), orders_writes_(orders_writes) {}

    // The record's address is the operation's context. Its number is a message's tag and the seed of its
    // data.
    Record& open(const Record& record);
    // Gives a write its target.
    void aim(Record& write, Buffer target);
    // Each target looks for the data of writes, as one does that polls its memory.
    void watch_writes();
    // The call that opened the newest record was refused.
    void withdraw();
    void complete(size_t member, const Completion& entry);

    // Until the end of the round, operations between these two may fail. kAnyMember stands for all.
    void excuse(size_t one, size_t other) { excused_.insert(std::minmax(one, other)); }
    [[nodiscard]] bool any_excuse() const { return !excused_.empty(); }
    // Until the end of the round, one-sided writes from the one to the other may fail as in doubt.
    void doubt_writes(size_t from, size_t to) { doubted_.emplace(from, to); }
    // The member's endpoint closes, and its operations with it.
    void forget(size_t member);

    [[nodiscard]] std::vector<Record*> open_receives(size_t member);
    [[nodiscard]] size_t undirected_receives(size_t member) { return undirected_receives_[member]; }
    // Describes an operation, other than a receive, that still has to end or to arrive. Empty if none does.
    [[nodiscard]] std::string unfinished() const;
    // How many additions to the member's counter must have happened, and how many may have.
    [[nodiscard]] std::pair<uint64_t, uint64_t> additions(size_t member) const;
    // The same for this round's writes to the member, if no fault excuses anything.
    [[nodiscard]] std::pair<uint64_t, uint64_t> writes_to(size_t member) const;
    // Whether a read, a write or an addition may still need the member's region.
    [[nodiscard]] bool uses_region_of(size_t member) const;
    void end_round();

    [[nodiscard]] size_t size() const { return records_.size(); }

private:
    [[nodiscard]] bool is_excused(const Record& record) const;
    [[nodiscard]] bool is_doubted(size_t from, size_t to) const;
    void watch(Record& write) const;
    void check_remote_data(size_t member, const Completion& entry);
    void check_arrival(const Record& receive, const Completion& entry);
    void check_order(const Record& receive, const Record& send);
    void note_unowned_error(size_t member, const Completion& entry);
    [[nodiscard]] uint64_t first_gap_after(const Record& send, size_t member, uint64_t direction,
                                           size_t other) const;
    [[nodiscard]] const char* unreported_loss(const Record& send) const;

    bool serves_writes_;
    bool orders_writes_;
    // The first is a blank, so that no message has the tag 0 of a receive that matched nothing.
    std::deque<Record> records_{{.kind = Record::Kind::receive, .ended = true}};
    size_t round_start_ = 0;
    uint64_t entries_ = 0;
    // When each member was told of a gap, by the direction and the other member.
    std::map<std::tuple<size_t, uint64_t, size_t>, std::set<uint64_t>> gaps_;
    std::map<size_t, size_t> undirected_receives_;
    std::set<std::pair<size_t, size_t>> excused_;
    std::set<std::pair<size_t, size_t>> doubted_;
    // For each member, the writes in doubt that failed with no context, as injects do.
    std::map<size_t, size_t> unowned_write_errors_;
    std::vector<Record*> watched_;
    std::set<size_t> restarted_;
    // For one incarnation of a sender and one of a receiver: which send each receive got.
    std::map<std::array<size_t, 4>, std::map<uint64_t, uint64_t>> matches_;
    std::set<std::pair<size_t, uint64_t>> fetched_values_;
};

} // namespace ibx::simulation
