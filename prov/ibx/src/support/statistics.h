#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The counts that FI_IBX_STATS prints.
namespace ibx {

// Named counts, gathered on request. Each part keeps plain integers and adds them here.
class Statistics {
public:
    // Values of one name are summed.
    void add(std::string_view name, uint64_t value);
    std::optional<uint64_t> find(std::string_view name) const;
    std::string text() const; // "name=value name=value"

private:
    std::vector<std::pair<std::string, uint64_t>> counts_;
};

} // namespace ibx
