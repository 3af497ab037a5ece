#include "harness/placement.h"

#include "harness/environment.h"

#include <atomic>
#include <sstream>

namespace ibx::test {
namespace {

std::atomic<uint64_t> draws;

std::optional<Placement> parse_placement(const std::string& word) {
    if (word == "host") return std::nullopt;
    for (const MemoryKind kind : kMemoryKinds) {
        if (word == name_of(kind)) return Placement{kind, 0};
        if (word == name_of(kind) + std::string("@1")) return Placement{kind, 1};
    }
    fail("IBX_TEST_BUFFERS has the word '" + word +
         "'; use host, plain, managed, pool, vmm or pinned_host, with @1 for the second GPU");
}

} // namespace

bool places_buffers() { return !variable("IBX_TEST_BUFFERS").empty(); }

bool offers_mr_hmem() { return places_buffers() && variable("IBX_TEST_MR_HMEM") == "1"; }

std::optional<Placement> draw_placement(Use use) {
    if (!places_buffers() || (use == Use::inject && offers_mr_hmem())) return std::nullopt;
    const std::string setting = variable("IBX_TEST_BUFFERS");
    const size_t slash = setting.find('/');
    std::istringstream list(use == Use::sink && slash != std::string::npos ? setting.substr(slash + 1)
                                                                           : setting.substr(0, slash));
    std::vector<std::optional<Placement>> choices;
    for (std::string word; std::getline(list, word, ',');) choices.push_back(parse_placement(word));
    require(!choices.empty(), "IBX_TEST_BUFFERS names a place on each side of its slash");
    return choices[std::hash<std::string>()(std::to_string(++draws)) % choices.size()];
}

void seed_placements(uint64_t seed) { draws = seed; }

} // namespace ibx::test
