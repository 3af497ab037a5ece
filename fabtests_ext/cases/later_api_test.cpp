// What libfabric added after 1.17, whose headers these tests are built against.
#include "cases/common.h"

#include <dlfcn.h>

namespace ibx::test {
namespace {

// The structs that a program allocates depend only on the version that it opens its fabric with.
std::shared_ptr<Domain> domain_of_version(uint32_t version, const Options& options = {}) {
    Info info = first_info(hints_for(options).get());
    info->fabric_attr->api_version = version;
    return std::make_shared<Domain>(std::move(info));
}

TEST(LaterApi, AnErrorEntryHasASourceFromVersion120) {
    for (const uint32_t version : {FI_VERSION(1, 19), FI_VERSION(1, 20)}) {
        Node node(domain_of_version(version), {});
        struct {
            fi_cq_err_entry head{};
            fi_addr_t src_addr = 7;
        } entry;
        check(fi_cancel(&node.ep()->fid, node.receive({}, 1)));
        ASSERT_EQ(fi_cq_readerr(node.cq.get(), &entry.head, 0), 1);
        EXPECT_EQ(entry.src_addr, version == FI_VERSION(1, 19) ? 7 : FI_ADDR_NOTAVAIL);
    }
}

TEST(LaterApi, ASubRegionLiesWithinItsBaseAndHoldsItOpen) {
    const auto domain = domain_of_version(FI_VERSION(2, 0));
    Bytes memory(3 * kSmall);
    Region base = domain->expose(Buffer(memory).subspan(kSmall, kSmall));
    Owned<fid_mr> part;
    const auto expose = [&](size_t offset, size_t size) {
        const iovec range{&memory[offset], size};
        const struct {
            fi_mr_attr head;
            void* hmem_data;
            size_t page_size;
            const fid_mr* base_mr;
            size_t sub_mr_cnt;
        } attributes{.head{.mr_iov = &range, .iov_count = 1, .access = FI_REMOTE_READ},
                     .base_mr = base.mr.get()};
        return fi_mr_regattr(domain->domain.get(), &attributes.head, 0, out(part));
    };
    EXPECT_EQ(expose(kSmall - 1, 2), -FI_EINVAL);
    EXPECT_EQ(expose(kSmall + 1, kSmall), -FI_EINVAL);
    check(expose(kSmall + 1, kSmall - 1));
    EXPECT_EQ(try_close(base.mr), -FI_EBUSY);
    part.reset();
    EXPECT_EQ(try_close(base.mr), 0);
}

struct LaterDomainAttributes {
    fi_domain_attr head;
    size_t max_ep_auth_key;
    uint32_t max_group_id;
    uint64_t max_cntr_value;
    uint64_t max_err_cntr_value;
};

TEST(LaterApi, DomainHintsAreMetOrRefused) {
    if (fi_version() < FI_VERSION(2, 5))
        GTEST_SKIP() << "this needs libfabric 2.5 or later, as by LD_PRELOAD";
    // The fi_getinfo that this program is linked to would drop the later fields.
    const auto getinfo =
        reinterpret_cast<decltype(&fi_getinfo)>(dlvsym(RTLD_DEFAULT, "fi_getinfo", "FABRIC_1.9"));
    Info answer;
    const auto ask = [&](LaterDomainAttributes wanted, uint32_t version = FI_VERSION(2, 5)) {
        fi_fabric_attr fabric{.prov_name = const_cast<char*>("ibx")};
        const fi_info hints{.domain_attr = &wanted.head, .fabric_attr = &fabric};
        return getinfo(version, nullptr, nullptr, 0, &hints, out(answer));
    };
    EXPECT_EQ(ask({.max_ep_auth_key = 2}), -FI_ENODATA);
    EXPECT_EQ(ask({.max_group_id = 1}), -FI_ENODATA);
    EXPECT_EQ(ask({.max_group_id = 1}, FI_VERSION(1, 22)), 0);
    ASSERT_EQ(ask({.max_ep_auth_key = 1, .max_cntr_value = 1000, .max_err_cntr_value = 1000}), 0);
    const auto& granted = *reinterpret_cast<const LaterDomainAttributes*>(answer->domain_attr);
    EXPECT_EQ(granted.max_ep_auth_key, 1U);
    EXPECT_EQ(granted.max_cntr_value, UINT64_MAX);
    EXPECT_EQ(granted.max_err_cntr_value, UINT64_MAX);
}

int set_user_id(fid_av* av, fi_addr_t address, fi_addr_t user_id) {
    struct LaterOps {
        fi_ops_av head;
        void* for_auth_keys[2];
        int (*set_user_id)(fid_av*, fi_addr_t, fi_addr_t, uint64_t);
    };
    require(av->ops->size >= sizeof(LaterOps), "the vector has the calls of 1.20");
    return reinterpret_cast<LaterOps*>(av->ops)->set_user_id(av, address, user_id, 0);
}

TEST(LaterApi, AUserIdMayBeSetUntilTheCompletionIsRead) {
    Node sender;
    Node rig({.more_caps = FI_AV_USER_ID | FI_SOURCE_ERR});
    Owned<fid_av> av;
    fi_av_attr attributes{.flags = FI_AV_USER_ID};
    check(fi_av_open(rig.domain->domain.get(), &attributes, out(av), nullptr));
    Owned<fid_ep> ep;
    check(fi_endpoint(rig.domain->domain.get(), rig.domain->info.get(), out(ep), nullptr));
    check(fi_ep_bind(ep.get(), &av->fid, 0));
    check(fi_ep_bind(ep.get(), &rig.cq->fid, FI_TRANSMIT | FI_RECV));
    check(fi_enable(ep.get()));
    const Address name = sender.name();
    fi_addr_t address = 0;
    EXPECT_EQ(fi_av_insert(av.get(), &name.storage, 1, &address, FI_AV_USER_ID, nullptr), -FI_EBADFLAGS);
    check(fi_av_insert(av.get(), &name.storage, 1, &address, 0, nullptr));

    const fi_addr_t to = sender.insert(Address::of(&ep->fid));
    const auto deliver = [&] {
        check(fi_trecv(ep.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, nullptr));
        sender.finish(sender.send(to, {}, 1, FI_DELIVERY_COMPLETE));
    };
    deliver();
    const Completion nameless = rig.next();
    EXPECT_EQ(nameless.err, 0);
    EXPECT_EQ(nameless.source, FI_ADDR_NOTAVAIL);
    deliver();
    check(set_user_id(av.get(), address, 77));
    deliver();
    for (int count = 0; count < 2; ++count) EXPECT_EQ(rig.next().source, 77U);
    EXPECT_EQ(set_user_id(av.get(), 1, 78), -FI_EINVAL);
}

} // namespace
} // namespace ibx::test
