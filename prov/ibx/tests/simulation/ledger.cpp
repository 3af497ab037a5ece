#include "simulation/ledger.h"

#include <algorithm>
#include <cstring>

namespace ibx::simulation {
namespace {

using Kind = Record::Kind;

constexpr uint64_t kNeverTold = ~uint64_t{0};
constexpr size_t kLargestWriteInAFrame = 4 * kKiB;

std::string describe(const Record& record) {
    constexpr const char* kKinds[] = {"send", "receive", "write", "read", "addition"};
    return std::string(kKinds[size_t(record.kind)]) + " " + std::to_string(record.number) + " of " +
           std::to_string(record.local.size()) + " bytes by member " + std::to_string(record.owner) +
           (record.peer == kAnyMember ? "" : " with member " + std::to_string(record.peer));
}

void insist(bool holds, const Record& record, const char* complaint) {
    if (!holds) fail(describe(record) + " " + complaint);
}

// Leaves no byte as it was, so even a write of one byte shows.
void invert(Buffer memory) {
    uint8_t* next = memory.data();
    uint8_t* const end = next + memory.size();
    // By words, since tests are built without optimisation.
    for (uint64_t word = 0; size_t(end - next) >= sizeof word; next += sizeof word) {
        std::memcpy(&word, next, sizeof word);
        word = ~word;
        std::memcpy(next, &word, sizeof word);
    }
    for (; next < end; ++next) *next = ~*next;
}

void reuse_buffer(Record& record, size_t size) {
    record.reused = size;
    std::memset(record.local.data(), kBlank, size);
}

void check_reused_memory(const Record& record) {
    insist(is_blank(record.local.first(record.reused)), record, "had its buffer written to after it ended");
    if (record.kind != Kind::write || !record.delivered) return;
    invert(record.remote);
    insist(has_pattern(record.remote, record.number), record, "landed again after its target had seen it");
}

} // namespace

Record& Ledger::open(const Record& record) {
    Record& opened = records_.emplace_back(record);
    opened.number = records_.size() - 1;
    opened.ended = record.flags & FI_INJECT;
    opened.opened_at = entries_;
    undirected_receives_[record.owner] += record.peer == kAnyMember;
    return opened;
}

void Ledger::aim(Record& write, Buffer target) {
    write.remote = target;
    fill(target, write.number);
    invert(target);
    watched_.push_back(&write);
}

// A large write that the target serves is a rendezvous, which may start again until it has ended.
void Ledger::watch(Record& write) const {
    const bool may_restart =
        serves_writes_ && write.remote.size() > kLargestWriteInAFrame && !write.ended && !write.reported;
    if (write.delivered || may_restart || !has_pattern(write.remote, write.number)) return;
    write.delivered = true;
    invert(write.remote);
}

void Ledger::watch_writes() {
    std::set<std::pair<size_t, size_t>> behind; // a write from the one to the other has yet to land
    for (Record* write : watched_) {
        watch(*write);
        if (!orders_writes_ || write->remote.empty() || is_excused(*write) ||
            is_doubted(write->owner, write->peer))
            continue;
        if (!write->delivered && !has_pattern(write->remote, write->number))
            behind.emplace(write->owner, write->peer);
        insist(!write->delivered || !behind.contains({write->owner, write->peer}), *write,
               "passed an earlier write");
    }
    std::erase_if(watched_, [](const Record* write) { return write->delivered; });
}

void Ledger::withdraw() {
    std::erase(watched_, &records_.back());
    undirected_receives_[records_.back().owner] -= records_.back().peer == kAnyMember;
    records_.pop_back();
}

bool Ledger::is_excused(const Record& record) const {
    return std::any_of(excused_.begin(), excused_.end(), [&](const auto& pair) {
        const auto fits = [&](size_t one, size_t other) {
            return (pair.first == one || pair.first == kAnyMember) &&
                   (pair.second == other || pair.second == kAnyMember);
        };
        return fits(record.owner, record.peer) || fits(record.peer, record.owner);
    });
}

// kAnyMember for `to` asks about any of the member's writes.
bool Ledger::is_doubted(size_t from, size_t to) const {
    return std::ranges::any_of(doubted_, [&](const auto& pair) {
        return (pair.first == from || pair.first == kAnyMember) &&
               (pair.second == to || pair.second == kAnyMember || to == kAnyMember);
    });
}

// The failure of an inject, or the report of a gap, which names the other member by its address.
void Ledger::note_unowned_error(size_t member, const Completion& entry) {
    require(entry.err != 0, "an entry with no context is an error");
    const std::string_view text(static_cast<const char*>(entry.err_data), entry.err_data_size);
    if ((entry.flags & FI_WRITE) && entry.err == FI_ECONNABORTED && is_doubted(member, kAnyMember)) {
        ++unowned_write_errors_[member];
        return;
    }
    const auto names = [&](size_t other) { return text.find(sim::ipv4_address(other) + ":") != text.npos; };
    // A sender that took its peer for dead reports what it gave up on their next connection.
    const auto is_news_of = [&](const Record& send) {
        if (send.kind != Kind::send || !send.failed || send.delivered || send.peer != member) return false;
        return names(send.owner) && first_gap_after(send, member, FI_RECV, send.owner) == kNeverTold;
    };
    if (!any_excuse() && !(entry.flags == FI_RECV && std::ranges::any_of(records_, is_news_of)))
        fail("member " + std::to_string(member) +
             " got an error with no fault to explain it: " + text.data());
    if (entry.flags & FI_TAGGED) records_.at(entry.tag).failed = true;
    if (entry.flags != FI_SEND && entry.flags != FI_RECV) return;
    constexpr size_t kMostMembers = 9;
    for (size_t other = 0; other < kMostMembers; ++other) {
        if (names(other)) gaps_[{member, entry.flags, other}].insert(entries_);
    }
}

void Ledger::complete(size_t member, const Completion& entry) {
    ++entries_;
    if (entry.flags & FI_REMOTE_CQ_DATA) return check_remote_data(member, entry);
    if (!entry.op_context) return note_unowned_error(member, entry);
    Record& record = *static_cast<Record*>(entry.op_context);
    insist(record.owner == member, record, "ended on another member's queue");
    insist(!std::exchange(record.ended, true), record, "ended twice");
    undirected_receives_[member] -= record.peer == kAnyMember;
    record.failed = entry.err != 0 && entry.err != FI_ETRUNC;
    if (record.failed) {
        if (record.kind == Kind::receive && entry.tag != 0) records_.at(entry.tag).failed_a_receive = true;
        if (record.kind == Kind::write && entry.err == FI_ECONNABORTED && is_doubted(member, record.peer))
            return;
        if (record.kind == Kind::read || (record.kind == Kind::receive && !record.cancelled))
            reuse_buffer(record, record.local.size());
        const bool half_received = record.peer == kAnyMember && any_excuse();
        if (is_excused(record) || half_received || (record.cancelled && entry.err == FI_ECANCELED)) return;
        fail(describe(record) + " failed with no fault to explain it: " + fi_strerror(entry.err));
    }
    if (record.kind == Kind::receive) check_arrival(record, entry);
    if (record.kind == Kind::read) {
        insist(std::memcmp(record.local.data(), record.remote.data(), record.local.size()) == 0, record,
               "has wrong data");
        reuse_buffer(record, record.local.size());
    }
    if (record.kind == Kind::receive) reuse_buffer(record, entry.len);
    if (record.kind == Kind::write && (record.flags & FI_DELIVERY_COMPLETE)) {
        watch(record);
        insist(record.delivered, record, "completed before its data was there");
    }
    if (record.kind == Kind::add) {
        uint64_t fetched = 0;
        std::memcpy(&fetched, record.local.data(), sizeof fetched);
        insist(fetched_values_.emplace(record.peer, fetched).second, record,
               "fetched the same value as another");
    }
    // The application owns the buffer again, so a late read of it shows as wrong data.
    if (record.kind == Kind::send || record.kind == Kind::write)
        std::memset(record.local.data(), kBlank, record.local.size());
}

void Ledger::check_remote_data(size_t member, const Completion& entry) {
    Record& write = records_.at(entry.data);
    insist((write.flags & FI_REMOTE_CQ_DATA) && write.peer == member, write,
           "has no CQ data for this member");
    insist(!std::exchange(write.reported, true), write, "was reported to its target twice");
    insist(entry.len == write.remote.size(), write, "was reported with the wrong length");
    watch(write);
    insist(write.delivered, write, "was reported before its data was there");
}

void Ledger::check_arrival(const Record& receive, const Completion& entry) {
    insist(entry.tag < records_.size() && records_[entry.tag].kind == Kind::send, receive,
           "got what nobody sent");
    Record& send = records_[entry.tag];
    insist(send.peer == receive.owner, send, "reached the wrong member");
    insist(receive.peer == kAnyMember || receive.peer == send.owner, receive,
           "took another member's message");
    insist(!std::exchange(send.delivered, true), send, "arrived twice");
    send.delivered_at = entries_;
    insist(entry.len == std::min(send.local.size(), receive.local.size()), send,
           "arrived with the wrong length");
    insist(entry.olen == send.local.size() - entry.len, send, "was truncated without a word");
    insist(has_pattern(receive.local.first(entry.len), send.number), send, "arrived with wrong data");
    check_order(receive, send);
}

// Every receive takes any tag, so later receives must get later messages.
void Ledger::check_order(const Record& receive, const Record& send) {
    auto& matches = matches_[{send.owner, send.incarnation, receive.owner, receive.incarnation}];
    const auto match = matches.emplace(receive.number, send.number).first;
    insist(match == matches.begin() || std::prev(match)->second < send.number, send, "was overtaken");
    insist(std::next(match) == matches.end() || std::next(match)->second > send.number, send,
           "overtook another");
}

void Ledger::forget(size_t member) {
    undirected_receives_[member] = 0;
    restarted_.insert(member);
    for (Record& record : records_) {
        if (record.owner == member && !std::exchange(record.ended, true)) record.failed = true;
    }
}

std::vector<Record*> Ledger::open_receives(size_t member) {
    std::vector<Record*> receives;
    for (auto record = records_.begin() + round_start_; record != records_.end(); ++record) {
        if (record->kind == Kind::receive && record->owner == member && !record->ended)
            receives.push_back(&*record);
    }
    return receives;
}

uint64_t Ledger::first_gap_after(const Record& send, size_t member, uint64_t direction, size_t other) const {
    const auto gaps = gaps_.find({member, direction, other});
    if (gaps == gaps_.end() || *gaps->second.rbegin() <= send.opened_at) return kNeverTold;
    return *gaps->second.upper_bound(send.opened_at);
}

// Null if both sides have heard of it, and the receiver before it got any later message.
const char* Ledger::unreported_loss(const Record& send) const {
    if (!send.failed && first_gap_after(send, send.owner, FI_SEND, send.peer) == kNeverTold)
        return "is missing, and its sender was not told";
    if (send.failed_a_receive) return nullptr;
    const uint64_t told_at = first_gap_after(send, send.peer, FI_RECV, send.owner);
    if (told_at == kNeverTold) return "is missing, and its receiver was not told";
    const bool passed = std::any_of(records_.begin() + send.number, records_.end(), [&](const Record& later) {
        return later.kind == Kind::send && later.delivered && later.owner == send.owner &&
               later.peer == send.peer && later.delivered_at < told_at;
    });
    return passed ? "is missing, and a later message was matched before its receiver was told" : nullptr;
}

std::string Ledger::unfinished() const {
    std::map<size_t, size_t> write_errors = unowned_write_errors_;
    for (auto record = records_.begin() + round_start_; record != records_.end(); ++record) {
        if (record->kind == Kind::receive) continue;
        if (!record->ended) return describe(*record) + " has not ended";
        // Whatever happened afterwards, a message that was reported delivered is with the receiver.
        const bool promised = record->kind == Kind::send && !record->failed &&
                              !restarted_.contains(record->peer) &&
                              (record->flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE));
        if (is_excused(*record) && !promised) {
            // What a process had not sent or received when it ended goes with it.
            const bool both_live = !restarted_.contains(record->owner) && !restarted_.contains(record->peer);
            const bool missing = record->kind == Kind::send && !record->delivered && both_live;
            if (const char* complaint = missing ? unreported_loss(*record) : nullptr)
                return describe(*record) + " " + complaint;
            continue;
        }
        const bool has_arrived = record->flags & FI_REMOTE_CQ_DATA ? record->reported : record->delivered;
        if (has_arrived || (record->kind != Kind::send && record->kind != Kind::write)) continue;
        if (record->kind == Kind::write && is_doubted(record->owner, record->peer)) {
            if (record->failed || write_errors[record->owner]-- > 0) continue;
        }
        return describe(*record) + " has not arrived";
    }
    return "";
}

std::pair<uint64_t, uint64_t> Ledger::additions(size_t member) const {
    std::pair<uint64_t, uint64_t> bounds;
    for (const Record& record : records_) {
        if (record.kind != Kind::add || record.peer != member) continue;
        bounds.first += !record.failed;
        ++bounds.second;
    }
    return bounds;
}

std::pair<uint64_t, uint64_t> Ledger::writes_to(size_t member) const {
    std::pair<uint64_t, uint64_t> bounds;
    for (auto record = records_.begin() + round_start_; record != records_.end(); ++record) {
        if (record->kind != Kind::write || record->peer != member) continue;
        const bool may_fail_unseen = (record->flags & FI_INJECT) && is_doubted(record->owner, member);
        bounds.first += !record->failed && !may_fail_unseen;
        ++bounds.second;
    }
    return bounds;
}

bool Ledger::uses_region_of(size_t member) const {
    return std::any_of(records_.begin() + round_start_, records_.end(), [&](const Record& record) {
        return record.peer == member && record.kind >= Kind::write &&
               (!record.ended || (record.kind == Kind::write && !record.delivered));
    });
}

void Ledger::end_round() {
    for (; round_start_ < records_.size(); ++round_start_) {
        insist(records_[round_start_].ended, records_[round_start_], "never ended");
        check_reused_memory(records_[round_start_]);
    }
    excused_.clear();
    doubted_.clear();
    unowned_write_errors_.clear();
    watched_.clear();
    restarted_.clear();
}

} // namespace ibx::simulation
