#include "support/statistics.h"

#include "support/text.h"

namespace ibx {

void Statistics::add(std::string_view name, uint64_t value) {
    for (auto& [known, sum] : counts_) {
        if (known != name) continue;
        sum += value;
        return;
    }
    counts_.emplace_back(name, value);
}

std::optional<uint64_t> Statistics::find(std::string_view name) const {
    for (const auto& [known, sum] : counts_) {
        if (known == name) return sum;
    }
    return std::nullopt;
}

std::string Statistics::text() const {
    std::string line;
    for (const auto& [name, sum] : counts_) line += concat(line.empty() ? "" : " ", name, "=", sum);
    return line;
}

} // namespace ibx
