#include "simulation/ledger.h"

#include <algorithm>
#include <cstring>

namespace ibx::simulation {
namespace {

using Kind = Record::Kind;

constexpr uint64_t kNeverTold = ~uint64_t{0};

std::string describe(const Record& record) {
    constexpr const char* kKinds[] = {"send", "receive", "write", "read", "addition"};
    return std::string(kKinds[size_t(record.kind)]) + " " + std::to_string(record.number) + " of " +
           std::to_string(record.local.size()) + " bytes by member " + std::to_string(record.owner) +
           (record.peer == kAnyMember ? "" : " with member " + std::to_string(record.peer));
}

void insist(bool holds, const Record& record, const char* complaint) {
    if (!holds) fail(describe(record) + " " + complaint);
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

void Ledger::withdraw() {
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

// The failure of an inject, or the report of a gap, which names the other member by its address.
void Ledger::note_unowned_error(size_t member, const Completion& entry) {
    require(entry.err != 0, "an entry with no context is an error");
    const std::string_view text(static_cast<const char*>(entry.err_data), entry.err_data_size);
    if (!any_excuse())
        fail("member " + std::to_string(member) +
             " got an error with no fault to explain it: " + text.data());
    if (entry.flags & FI_TAGGED) records_.at(entry.tag).failed = true;
    if (entry.flags != FI_SEND && entry.flags != FI_RECV) return;
    constexpr size_t kMostMembers = 9;
    for (size_t other = 0; other < kMostMembers; ++other) {
        if (text.find(sim::ipv4_address(other) + ":") != text.npos)
            gaps_[{member, entry.flags, other}].insert(entries_);
    }
}

void Ledger::complete(size_t member, const Completion& entry) {
    ++entries_;
    if (!entry.op_context) return note_unowned_error(member, entry);
    Record& record = *static_cast<Record*>(entry.op_context);
    insist(record.owner == member, record, "ended on another member's queue");
    insist(!std::exchange(record.ended, true), record, "ended twice");
    undirected_receives_[member] -= record.peer == kAnyMember;
    record.failed = entry.err != 0 && entry.err != FI_ETRUNC;
    if (record.failed) {
        if (record.kind == Kind::receive && entry.tag != 0) records_.at(entry.tag).failed_a_receive = true;
        const bool half_received = record.peer == kAnyMember && any_excuse();
        if (is_excused(record) || half_received || (record.cancelled && entry.err == FI_ECANCELED)) return;
        fail(describe(record) + " failed with no fault to explain it: " + fi_strerror(entry.err));
    }
    if (record.kind == Kind::receive) check_arrival(record, entry);
    if (record.kind == Kind::read)
        insist(std::memcmp(record.local.data(), record.remote.data(), record.local.size()) == 0, record,
               "has wrong data");
    if (record.kind == Kind::write && (record.flags & FI_DELIVERY_COMPLETE)) {
        insist(has_pattern(record.remote, record.number), record, "completed before its data was there");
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

// Null if both sides have heard of it, and the receiver before it got any later message.
const char* Ledger::unreported_loss(const Record& send) const {
    const auto first_gap = [&](size_t member, uint64_t direction, size_t other) {
        const auto gaps = gaps_.find({member, direction, other});
        if (gaps == gaps_.end() || *gaps->second.rbegin() <= send.opened_at) return kNeverTold;
        return *gaps->second.upper_bound(send.opened_at);
    };
    if (!send.failed && first_gap(send.owner, FI_SEND, send.peer) == kNeverTold)
        return "is missing, and its sender was not told";
    if (send.failed_a_receive) return nullptr;
    const uint64_t told_at = first_gap(send.peer, FI_RECV, send.owner);
    if (told_at == kNeverTold) return "is missing, and its receiver was not told";
    const bool passed = std::any_of(records_.begin() + send.number, records_.end(), [&](const Record& later) {
        return later.delivered && later.owner == send.owner && later.peer == send.peer &&
               later.delivered_at < told_at;
    });
    return passed ? "is missing, and a later message was matched before its receiver was told" : nullptr;
}

std::string Ledger::unfinished() const {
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
        const bool lost_message = record->kind == Kind::send && !record->delivered;
        const bool lost_write = record->kind == Kind::write && !has_pattern(record->remote, record->number);
        if (lost_message || lost_write) return describe(*record) + " has not arrived";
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

void Ledger::end_round() {
    for (; round_start_ < records_.size(); ++round_start_) {
        insist(records_[round_start_].ended, records_[round_start_], "never ended");
    }
    excused_.clear();
    restarted_.clear();
}

} // namespace ibx::simulation
