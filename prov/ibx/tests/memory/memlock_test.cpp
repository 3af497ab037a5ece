#include "memory/memlock.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "harness/child.h"

namespace ibx::test {
namespace {

constexpr size_t kLowLimit = 32 << 10;

// A new user namespace gives every capability, but the kernel still counts its pinned pages.
TEST(Memlock, TheCapabilityOfAUserNamespaceDoesNotLiftTheLimit) {
    for (const bool maps_itself : {true, false}) {
        Child container([maps_itself](Pipe& parent) {
            const rlimit low{kLowLimit, kLowLimit};
            check_system(setrlimit(RLIMIT_MEMLOCK, &low));
            const uid_t outside = geteuid();
            const bool apart = unshare(CLONE_NEWUSER) == 0;
            parent.send(apart);
            if (!apart) return;
            if (maps_itself) std::ofstream("/proc/self/uid_map") << "0 " << outside << " 1\n";
            EXPECT_EQ(geteuid() == 0, maps_itself);
            EXPECT_EQ(memlock_limit(), kLowLimit) << "with a map: " << maps_itself;
        });
        if (!container.receive<bool>()) GTEST_SKIP() << "this process may not make a user namespace";
        container.join();
    }
}

} // namespace
} // namespace ibx::test
