#include <rdma/fabric.h>

#include "harness/harness.h"
#include "machine.h"
#include "sim/control.h"

namespace ibx::test {
namespace {

// A stale registration shows only if the adapter holds on to the old pages, which is too slow for the rest.
class PinPages : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo& test) override {
        sim::reset({.pin_pages = std::string_view(test.name()).starts_with("NoStaleBytes")});
    }
};
[[maybe_unused]] const bool pinning =
    (testing::UnitTest::GetInstance()->listeners().Append(new PinPages), true);

TEST(Discovery, TheNearestOfFourAdaptersComesFirstWithItsPciAddress) {
    for (int home = 0; home < 4; ++home) {
        Child([home](Pipe&) {
            const FourNodeMachine machine(stay_on_this_cpu(), home);
            sim::reset({.adapters = 4});
            Info first;
            check(fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints_for({}).get(), out(first)));
            const fi_info* last = first.get();
            while (last->next) last = last->next;
            const auto node_of = [](const fi_info* info) {
                return info->nic->bus_attr->attr.pci.bus_id / 16 - 1;
            };
            EXPECT_EQ(first->nic->device_attr->name, "sim" + std::to_string(home));
            EXPECT_EQ(node_of(first.get()), home);
            EXPECT_EQ(node_of(last), (home + 2) % 4);
        }).join();
    }
}

TEST(Discovery, ANearAdapterThatIsDownDoesNotComeFirst) {
    Child([](Pipe&) {
        const FourNodeMachine machine(stay_on_this_cpu(), 0);
        sim::reset({.adapters = 4});
        sim::set_port(0, false);
        EXPECT_STREQ(first_info(hints_for({}).get())->nic->device_attr->name, "sim1");
    }).join();
}

TEST(LowLimit, ALargeMessageIsCopiedAndOnesThatFitEvictEachOther) {
    Child([](Pipe&) {
        sim::reset({.memlock_bytes = 8 * kMiB});
        const LogCapture log;
        Pair pair;
        for (int i = 0; i < 2; ++i) exchange(pair.a, pair.to_b, pair.b, 16 * kMiB);
        EXPECT_EQ(log.lines_with("ulimit -l").size(), 1U);
        const uint64_t copied = pair.b.statistic("copied_bytes");
        EXPECT_EQ(copied, 32 * kMiB);

        const Bytes messages = pattern(16 * kMiB, 1);
        Bytes buffer(kMiB / 2);
        for (size_t offset = 0; offset < messages.size(); offset += kMiB) {
            Operation received = pair.b.receive(buffer, 0);
            pair.a.finish(pair.a.send(pair.to_b, View(messages).subspan(offset, buffer.size()), 0));
            pair.b.finish(received);
        }
        EXPECT_GT(pair.a.statistic("cache_evictions"), 0U);
        EXPECT_EQ(pair.b.statistic("copied_bytes"), copied);
    }).join();
}

} // namespace
} // namespace ibx::test
