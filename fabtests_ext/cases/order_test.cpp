// Sends, RMA and atomics, mixed at random under fences, completion levels and every message order.
// IBX_SEEDS=N runs that many seeds, starting at IBX_FIRST_SEED.
#include "cases/order_run.h"

#include <random>

namespace ibx::test::order {
namespace {

constexpr uint64_t kOrders[] = {
    FI_ORDER_SAS,        FI_ORDER_SAW,       FI_ORDER_SAR,     FI_ORDER_WAS,        FI_ORDER_WAW,
    FI_ORDER_WAR,        FI_ORDER_RAS,       FI_ORDER_RAW,     FI_ORDER_RAR,        FI_ORDER_RMA_WAW,
    FI_ORDER_RMA_WAR,    FI_ORDER_RMA_RAW,   FI_ORDER_RMA_RAR, FI_ORDER_ATOMIC_WAW, FI_ORDER_ATOMIC_WAR,
    FI_ORDER_ATOMIC_RAW, FI_ORDER_ATOMIC_RAR};

// Of every three seeds, two ask for one order alone, each with one kind of key. The third asks for several.
constexpr size_t kSeedsForEveryOrder = 3 * std::size(kOrders);

Options options_for(uint64_t seed, fi_ep_type type, std::mt19937_64& random) {
    Options options{.type = type,
                    .more_caps = FI_FENCE,
                    .mr_mode = seed % 3 == 1 ? kApplicationKeys : kProviderKeys,
                    .order = kOrders[seed / 3 % std::size(kOrders)],
                    .tx_flags = FI_COMPLETION,
                    .rx_flags = FI_COMPLETION,
                    .tx_size = random() % 4 == 0 ? 4U : 0U,
                    .selective = random() % 2 == 0};
    if (seed % 3 != 2) return options;
    const uint64_t rarity = 1 + random() % 8;
    for (const uint64_t order : kOrders)
        if (random() % rarity == 0) options.order |= order;
    if (random() % 3 == 0) options.mr_mode = kApplicationKeys;
    return options;
}

void run_seed(uint64_t seed, fi_ep_type type, bool fenced_matches) {
    std::mt19937_64 random(2 * seed + (type == FI_EP_MSG));
    const Setup setup{options_for(seed, type, random), random() % 4 != 0, random() % 2 == 0};
    std::string story = std::string("Asked for ") + fi_tostr(&setup.options.order, FI_TYPE_MSG_ORDER) +
                        (setup.options.mr_mode == kProviderKeys ? " and provider" : " and application") +
                        " keys.";
    std::deque<Setting> settings;
    for (const auto& [name, value] : {std::pair{"FI_IBX_CREDITS", "2"},
                                      {"FI_IBX_EAGER_LIMIT", random() % 2 == 0 ? "1k" : "256k"},
                                      {"FI_IBX_DIRECT_LIMIT", "0"},
                                      {"FI_IBX_RENDEZVOUS", random() % 2 == 0 ? "write" : "copy"}}) {
        if (random() % 4 != 0) continue;
        settings.emplace_back(name, value);
        story.append(" ").append(name).append("=").append(value);
    }
    try {
        run_program(setup, {.seed = random(),
                            .transfers = scaled(80, 200, 400),
                            .selective = setup.options.selective,
                            .fenced_matches = fenced_matches});
    } catch (const std::exception& broken) {
        const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
        ADD_FAILURE() << broken.what() << "\n"
                      << story << "\nTo replay, on the same link: " << (long_run() ? "IBX_TEST_LONG=1 " : "")
                      << "IBX_FIRST_SEED=" << seed
                      << " IBX_SEEDS=1 ibx_blackbox --gtest_filter=" << test.test_suite_name() << "."
                      << test.name();
    }
}

void run_seeds(size_t usual_count, fi_ep_type type, bool fenced_matches) {
    const auto number = [](const char* name, uint64_t otherwise) {
        return variable(name).empty() ? otherwise : std::stoul(variable(name));
    };
    const uint64_t first = number("IBX_FIRST_SEED", 0);
    const uint64_t end = first + number("IBX_SEEDS", usual_count);
    for (uint64_t seed = first; seed < end && !testing::Test::HasFailure(); ++seed)
        run_seed(seed, type, fenced_matches);
}

using OrderModel = EitherType;
INSTANTIATE_TEST_SUITE_P(, OrderModel, testing::Values(FI_EP_RDM, FI_EP_MSG), type_name);

TEST_P(OrderModel, HoldsUnderEveryOrder) {
    run_seeds(scaled(6, kSeedsForEveryOrder, 20 * kSeedsForEveryOrder), GetParam(), false);
}

TEST_P(OrderModel, HoldsWhenAFenceAsksForAMatch) { run_seeds(scaled(1, 12, 200), GetParam(), true); }

} // namespace
} // namespace ibx::test::order
