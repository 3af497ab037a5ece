// In the black-box suite's mixed pairs the proxied end starts the operations. Here the direct one does, and
// must do without the descriptors and one-sided keys that it would use with its own kind.

#include <rdma/fi_atomic.h>

#include "daemon_process.h"
#include "harness/harness.h"

namespace ibx::test {
namespace {

void operate_on_proxied_end(Node& direct, fi_addr_t to, Node& proxied) {
    for (const size_t size : {size_t{8}, 8 * kKiB, 20 * kKiB, kMiB + 1}) {
        SCOPED_TRACE(size);
        exchange(direct, to, proxied, size);
        Bytes memory = blank(size), copy = blank(size);
        const Bytes written = pattern(size, size);
        const Region region = proxied.domain->expose(memory);
        direct.finish(direct.write(to, written, region.remote, FI_DELIVERY_COMPLETE));
        check_pattern(memory, size);
        direct.finish(direct.read(to, copy, region.remote));
        check_pattern(copy, size);
    }

    uint64_t total = 40, before = 0;
    const uint64_t addend = 2;
    const Region region = proxied.domain->expose({reinterpret_cast<uint8_t*>(&total), sizeof total});
    direct.finish(direct.start([&](Operation context) {
        return fi_fetch_atomic(direct.ep(), &addend, 1, nullptr, &before, nullptr, to, region.remote.address,
                               region.remote.key, FI_UINT64, FI_SUM, context);
    }));
    EXPECT_EQ(before, 40U);
    EXPECT_EQ(total, 42U);
}

TEST(DirectPeerOnSoftRoce, SendsWritesReadsAndAdds) {
    const DaemonProcess daemon;
    const Setting second_end("IBX_TEST_PEER_LINK", "verbs");
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        for (const int keys : {kProviderKeys, kApplicationKeys}) {
            Pair pair({.type = type, .mr_mode = keys});
            operate_on_proxied_end(pair.b, pair.to_a, pair.a);
            EXPECT_GT(pair.b.statistic("verbs_frames"), 0U);
            EXPECT_GT(pair.a.statistic("proxy_frames"), 0U);
        }
    }
}

} // namespace
} // namespace ibx::test
