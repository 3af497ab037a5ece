#include "simulation/ledger.h"

#include <algorithm>
#include <cstring>

namespace ibx::simulation {
namespace {

using Kind = Record::Kind;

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

void Ledger::complete(size_t member, const Completion& entry) {
    if (!entry.op_context) { // an inject that failed
        require(entry.err != 0 && any_excuse(),
                "an entry with no context is the error of an inject, after a fault");
        return;
    }
    Record& record = *static_cast<Record*>(entry.op_context);
    insist(record.owner == member, record, "ended on another member's queue");
    insist(!std::exchange(record.ended, true), record, "ended twice");
    undirected_receives_[member] -= record.peer == kAnyMember;
    record.failed = entry.err != 0 && entry.err != FI_ETRUNC;
    if (record.failed) {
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

std::string Ledger::unfinished() const {
    for (auto record = records_.begin() + round_start_; record != records_.end(); ++record) {
        if (record->kind == Kind::receive) continue;
        if (!record->ended) return describe(*record) + " has not ended";
        // Whatever happened afterwards, a message that was reported delivered is with the receiver.
        const bool promised = record->kind == Kind::send && !record->failed &&
                              !restarted_.contains(record->peer) &&
                              (record->flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE));
        if (is_excused(*record) && !promised) continue;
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
