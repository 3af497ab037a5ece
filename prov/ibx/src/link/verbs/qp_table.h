#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

// Finds what belongs to a QP by its number, which is all that a completion from an SRQ tells. A small
// direct-mapped cache stands before the hash table.
namespace ibx::verbs {

template <typename Owner>
class QpTable {
public:
    void add(uint32_t number, Owner& owner) { all_.emplace(number, &owner); }

    void remove(uint32_t number) {
        all_.erase(number);
        recent_[number % recent_.size()] = {};
    }

    Owner* find(uint32_t number) {
        Entry& entry = recent_[number % recent_.size()];
        if (entry.number != number) [[unlikely]] {
            entry = look_up(number);
        }
        return entry.owner;
    }

    // Null unless find() has seen this number lately.
    Owner* find_recent(uint32_t number) const {
        const Entry& entry = recent_[number % recent_.size()];
        return entry.number == number ? entry.owner : nullptr;
    }

    size_t size() const { return all_.size(); }

private:
    struct Entry {
        uint32_t number = 0;
        Owner* owner = nullptr;
    };

    [[gnu::noinline]] Entry look_up(uint32_t number) const {
        const auto found = all_.find(number);
        return found == all_.end() ? Entry{} : Entry{number, found->second};
    }

    std::array<Entry, 256> recent_{};
    std::unordered_map<uint32_t, Owner*> all_;
};

} // namespace ibx::verbs
