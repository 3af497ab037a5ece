// What fi_mr(3) says of a region, beyond reading and writing it.
#include "cases/common.h"

#include <sys/mman.h>

namespace ibx::test {
namespace {

TEST(Regions, RawKeysWorkInEveryMode) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair({.mr_mode = mr_mode});
        const Window unused(pair.b, kSmall);
        const Window window(pair.b, kSmall);
        fid_mr* mr = window.region.mr.get();
        Remote remote{1, 0};
        size_t size = 0;
        EXPECT_EQ(fi_mr_raw_attr(mr, &remote.address, nullptr, &size, 0), -FI_ETOOSMALL);
        ASSERT_EQ(size, pair.b.info().domain_attr->mr_key_size);
        Bytes raw(size);
        EXPECT_EQ(fi_mr_raw_attr(mr, &remote.address, raw.data(), &size, FI_MORE), -FI_EBADFLAGS);
        check(fi_mr_raw_attr(mr, &remote.address, raw.data(), &size, 0));

        fid_domain* domain = pair.a.domain->domain.get();
        EXPECT_EQ(fi_mr_map_raw(domain, remote.address, raw.data(), size - 1, &remote.key, 0), -FI_EINVAL);
        check(fi_mr_map_raw(domain, remote.address, raw.data(), size, &remote.key, 0));
        pair.a.finish(pair.a.write(pair.to_b, pattern(kSmall, 1), remote, FI_DELIVERY_COMPLETE));
        check_pattern(window.bytes, 1);
        EXPECT_EQ(fi_mr_unmap_key(domain, remote.key), 0);
    }
}

TEST(Regions, FollowNewPagesUnlessTheProgramPromisedToKeepThem) {
    constexpr size_t kSize = 64 * kKiB;
    Pair pair({.mr_mode = FI_MR_PROV_KEY | FI_MR_VIRT_ADDR});
    const Mapping memory(kSize);
    const Region region = pair.b.expose(memory);
    ASSERT_EQ(
        mmap(memory.data(), kSize, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        memory.data());
    pair.a.finish(pair.a.write(pair.to_b, pattern(kSize, 1), region.remote, FI_DELIVERY_COMPLETE));
    EXPECT_TRUE(has_pattern(memory, 1));
    EXPECT_EQ(pair.a.statistic("one_sided_ops"), 0U);
}

TEST(Regions, NoFlagOrRightIsIgnored) {
    Node node({.more_caps = FI_RMA_EVENT, .counted = FI_SEND});
    const Node stranger;
    Bytes memory(kSmall);
    Owned<fid_mr> mr;
    const auto expose = [&](uint64_t access) {
        return fi_mr_reg(node.domain->domain.get(), memory.data(), kSmall, access, 0, 0, 0, out(mr), nullptr);
    };
    EXPECT_EQ(expose(FI_REMOTE_WRITE | FI_RMA_PMEM), -FI_EBADFLAGS);
    check(expose(FI_REMOTE_WRITE | FI_SEND | FI_COLLECTIVE));
    EXPECT_EQ(fi_mr_bind(mr.get(), &node.ep()->fid, FI_REMOTE_WRITE), -FI_EBADFLAGS);
    EXPECT_EQ(fi_mr_bind(mr.get(), &stranger.ep()->fid, 0), -FI_EDOMAIN);
    check(fi_mr_bind(mr.get(), &node.ep()->fid, 0));
    check(fi_mr_bind(mr.get(), &node.counter(FI_SEND)->fid, FI_REMOTE_WRITE));
    EXPECT_EQ(fi_mr_bind(mr.get(), &node.counter(FI_SEND)->fid, FI_REMOTE_WRITE), -FI_EINVAL);
}

} // namespace
} // namespace ibx::test
