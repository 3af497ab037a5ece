// FI_COLLECTIVE, and the address vector sets that name a group's members.

#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>

#include "cases/common.h"

namespace ibx::test {
namespace {

constexpr size_t kMembers = 3;

struct Member {
    Member() {
        fi_eq_attr attributes{.wait_obj = FI_WAIT_UNSPEC};
        check(fi_eq_open(node.domain->fabric.get(), &attributes, out(node.eq), nullptr));
        check(fi_ep_bind(node.ep(), &node.eq->fid, 0));
        check(fi_enable(node.ep()));
    }

    Owned<fid_av_set> open_set(fi_addr_t first, fi_addr_t last, uint64_t stride = 1) const {
        fi_av_set_attr attributes{.start_addr = first, .end_addr = last, .stride = stride};
        Owned<fid_av_set> set;
        check(fi_av_set(node.av.get(), &attributes, out(set), nullptr));
        return set;
    }

    void join(const Owned<fid_av_set>& set) {
        check(fi_join_collective(node.ep(), FI_ADDR_NOTAVAIL, set.get(), 0, out(group), this));
    }

    Node node{{.more_caps = FI_COLLECTIVE, .enable = false}};
    Owned<fid_mc> group;
};

class Collectives : public testing::Test {
protected:
    Collectives() {
        for (auto& member : members) member = std::make_unique<Member>();
        for (auto& member : members) {
            for (auto& other : members) member->node.insert(other->node.name());
            member->join(member->open_set(0, kMembers - 1));
        }
        for (auto& member : members) expect_event(member->node.eq.get(), FI_JOIN_COMPLETE);
    }

    using Call = std::function<long(size_t rank, fid_ep*, fi_addr_t group, Operation)>;

    Operation start(size_t rank, const Call& call) {
        Member& member = *members[rank];
        return member.node.start([&](Operation context) {
            return call(rank, member.node.ep(), fi_mc_addr(member.group.get()), context);
        });
    }

    void on_all(const Call& call) {
        Operation started[kMembers];
        for (size_t rank = 0; rank < kMembers; ++rank) started[rank] = start(rank, call);
        for (size_t rank = 0; rank < kMembers; ++rank)
            EXPECT_EQ(members[rank]->node.finish(started[rank]).flags, FI_COLLECTIVE);
    }

    static long barrier(size_t, fid_ep* ep, fi_addr_t group, Operation context) {
        return fi_barrier(ep, group, context);
    }

    std::unique_ptr<Member> members[kMembers];
};

TEST_F(Collectives, ABarrierWaitsForTheLastMemberAndTakesNoReceive) {
    Bytes buffer(8);
    check(fi_recv(members[0]->node.ep(), buffer.data(), buffer.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    const Operation first = start(0, barrier);
    start(1, barrier);
    progress_for(20ms);
    EXPECT_FALSE(members[0]->node.has_finished(first));
    start(2, barrier);
    members[0]->node.finish(first);
    EXPECT_EQ(members[0]->node.pending(), 0U);
}

TEST_F(Collectives, ABarrierFailsWhenAMemberCloses) {
    const Operation started[] = {start(0, barrier), start(1, barrier)};
    progress_for(20ms);
    members[2].reset();
    for (size_t rank = 0; rank < 2; ++rank) EXPECT_NE(members[rank]->node.outcome(started[rank]).err, 0);
}

TEST_F(Collectives, DataGoesWhereItShould) {
    constexpr size_t kShare = 20'000;
    const Bytes whole = pattern(kMembers * kShare, 1);
    std::vector<Bytes> shares(kMembers, blank(kShare)), gathered(kMembers, blank(whole.size()));
    on_all([&](size_t rank, fid_ep* ep, fi_addr_t group, Operation context) {
        return fi_scatter(ep, rank == 1 ? whole.data() : nullptr, kShare, nullptr, shares[rank].data(),
                          nullptr, group, 1, FI_UINT8, 0, context);
    });
    on_all([&](size_t rank, fid_ep* ep, fi_addr_t group, Operation context) {
        return fi_allgather(ep, shares[rank].data(), kShare, nullptr, gathered[rank].data(), nullptr, group,
                            FI_UINT8, 0, context);
    });
    on_all([&](size_t rank, fid_ep* ep, fi_addr_t group, Operation context) {
        return fi_broadcast(ep, shares[rank].data(), kShare, nullptr, group, 0, FI_UINT8, 0, context);
    });
    for (size_t rank = 0; rank < kMembers; ++rank) {
        EXPECT_EQ(gathered[rank], whole);
        check_pattern(shares[rank], 1);
    }
}

TEST_F(Collectives, AReductionMayBeInPlace) {
    double values[kMembers][2] = {{1, 10}, {2, 20}, {4, 40}};
    on_all([&](size_t rank, fid_ep* ep, fi_addr_t group, Operation context) {
        return fi_allreduce(ep, values[rank], 2, nullptr, values[rank], nullptr, group, FI_DOUBLE, FI_SUM, 0,
                            context);
    });
    for (const double* sums : values) EXPECT_EQ(std::pair(sums[0], sums[1]), std::pair(7.0, 70.0));
}

TEST_F(Collectives, SetsCombineIntoASmallerGroup) {
    for (const size_t rank : {0, 2}) {
        Member& member = *members[rank];
        const auto set = member.open_set(0, 0), all = member.open_set(0, 2), ends = member.open_set(0, 2, 2);
        check(fi_av_set_union(set.get(), all.get()));
        check(fi_av_set_intersect(set.get(), ends.get()));
        check(fi_av_set_diff(all.get(), set.get()));
        EXPECT_EQ(fi_av_set_remove(all.get(), 0), -FI_EINVAL);
        EXPECT_EQ(fi_av_set_insert(all.get(), 1), -FI_EINVAL);
        member.join(set);
    }
    for (const size_t rank : {0, 2}) expect_event(members[rank]->node.eq.get(), FI_JOIN_COMPLETE);
    const Operation first = start(0, barrier);
    members[2]->node.finish(start(2, barrier));
    members[0]->node.finish(first);
}

TEST_F(Collectives, MistakesAreReported) {
    fid_ep* ep = members[0]->node.ep();
    const fi_addr_t group = fi_mc_addr(members[0]->group.get());
    float value[2] = {};
    EXPECT_EQ(fi_barrier(ep, 7, nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_broadcast(ep, value, 1, nullptr, group, 7, FI_FLOAT, 0, nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_allreduce(ep, value, 1, nullptr, value, nullptr, group, FI_FLOAT, FI_BOR, 0, nullptr),
              -FI_EOPNOTSUPP);
    fi_collective_attr attributes{.op = FI_BOR, .datatype = FI_FLOAT};
    EXPECT_EQ(fi_query_collective(members[0]->node.domain->domain.get(), FI_ALLREDUCE, &attributes, 0),
              -FI_EOPNOTSUPP);
    EXPECT_EQ(try_close(members[0]->node.endpoint), -FI_EBUSY);

    const Call uneven = [&](size_t rank, fid_ep* own, fi_addr_t address, Operation context) {
        return fi_broadcast(own, value, rank == 0 ? 1 : 2, nullptr, address, 0, FI_FLOAT, 0, context);
    };
    start(0, uneven);
    for (const size_t rank : {1, 2})
        EXPECT_EQ(members[rank]->node.outcome(start(rank, uneven)).err, FI_ETRUNC);
}

TEST_F(Collectives, NoFlagIsIgnored) {
    Member& member = *members[0];
    fid_ep* ep = member.node.ep();
    const fi_addr_t group = fi_mc_addr(member.group.get());
    float value = 0;
    for (const uint64_t flag : {FI_FENCE, FI_INJECT, FI_REMOTE_CQ_DATA, FI_TAGGED})
        EXPECT_EQ(fi_broadcast(ep, &value, 1, nullptr, group, 0, FI_FLOAT, flag, nullptr), -FI_EBADFLAGS)
            << flag;
    Owned<fid_mc> other;
    for (const uint64_t flag : {FI_SEND, FI_RECV, FI_MORE}) {
        EXPECT_EQ(
            fi_join_collective(ep, FI_ADDR_NOTAVAIL, member.open_set(0, 0).get(), flag, out(other), nullptr),
            -FI_EBADFLAGS);
    }
    Owned<fid_av_set> set;
    fi_av_set_attr attributes{.end_addr = 2, .stride = 1, .flags = FI_ALLTOALL_SET};
    EXPECT_EQ(fi_av_set(member.node.av.get(), &attributes, out(set), nullptr), -FI_EBADFLAGS);
    fi_collective_attr query{.op = FI_NOOP, .datatype = FI_VOID};
    EXPECT_EQ(fi_query_collective(member.node.domain->domain.get(), FI_BROADCAST, &query, 0), -FI_EOPNOTSUPP);
}

TEST_F(Collectives, ASetHoldsWhatItsRangeOrTheUniverseHas) {
    const Member& member = *members[0];
    const auto take_members = [](const Owned<fid_av_set>& set) {
        std::vector<fi_addr_t> found;
        for (fi_addr_t address = 0; address <= kMembers; ++address)
            if (fi_av_set_remove(set.get(), address) == 0) found.push_back(address);
        return found;
    };
    Owned<fid_av_set> set;
    fi_av_set_attr attributes{.start_addr = FI_ADDR_NOTAVAIL, .end_addr = 2, .stride = 1};
    EXPECT_EQ(fi_av_set(member.node.av.get(), &attributes, out(set), nullptr), -FI_EINVAL);
    attributes = {.flags = FI_UNIVERSE | FI_BARRIER_SET};
    check(fi_av_set(member.node.av.get(), &attributes, out(set), nullptr));
    check(fi_av_set_union(set.get(), set.get()));
    EXPECT_EQ(take_members(set), (std::vector<fi_addr_t>{0, 1, 2}));
    EXPECT_EQ(take_members(member.open_set(1, uint64_t{1} << 62)), (std::vector<fi_addr_t>{1, 2}));
    set = member.open_set(0, 2);
    check(fi_av_set_diff(set.get(), set.get()));
    EXPECT_TRUE(take_members(set).empty());
}

TEST_F(Collectives, AGroupThatHasClosedLeavesNoEvent) {
    members[0]->join(members[0]->open_set(0, 1));
    members[0]->group.reset();
    members[1]->join(members[1]->open_set(0, 1));
    expect_event(members[1]->node.eq.get(), FI_JOIN_COMPLETE);
    members[0]->join(members[0]->open_set(0, 0));
    progress_for(20ms);
    members[0]->group.reset();
    uint32_t type = 0;
    fi_eq_entry entry{};
    EXPECT_EQ(fi_eq_read(members[0]->node.eq.get(), &type, &entry, sizeof entry, 0), -FI_EAGAIN);
}

TEST(Collective, AJoinFailsIfAMemberNeverComes) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "200ms");
    Member member;
    member.node.insert(member.node.name());
    member.node.insert(vacated_address());
    member.join(member.open_set(0, 1));
    EXPECT_NE(next_event(member.node.eq.get()).error, 0);
}

TEST(Collective, ABroadcastFailsIfItsRootHasClosed) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "200ms");
    Member member;
    std::optional<Member> root(std::in_place);
    for (Member* each : {&*root, &member}) {
        each->node.insert(root->node.name());
        each->node.insert(member.node.name());
        each->join(each->open_set(0, 1));
    }
    for (Member* each : {&*root, &member}) expect_event(each->node.eq.get(), FI_JOIN_COMPLETE);
    root.reset();
    progress_for(20ms);
    uint64_t value = 0;
    check(fi_broadcast(member.node.ep(), &value, 1, nullptr, fi_mc_addr(member.group.get()), 0, FI_UINT64,
                       FI_COMPLETION, &value));
    EXPECT_NE(member.node.outcome(&value).err, 0);
}

TEST(Collective, UsesTheDomainsEventQueueAndItsOwnFlags) {
    const Options options{.more_caps = FI_COLLECTIVE, .tx_flags = FI_COMPLETION, .selective = true};
    Info info = first_info(hints_for(options).get());
    Owned<fid_fabric> fabric;
    check(fi_fabric(info->fabric_attr, out(fabric), nullptr));
    Owned<fid_eq> eq;
    fi_eq_attr eq_attributes{.wait_obj = FI_WAIT_UNSPEC};
    check(fi_eq_open(fabric.get(), &eq_attributes, out(eq), nullptr));
    Node node(std::make_shared<Domain>(std::move(info)), options);
    check(fi_domain_bind(node.domain->domain.get(), &eq->fid, 0));

    Owned<fid_av_set> set;
    fi_av_set_attr attributes{.end_addr = node.insert(node.name()), .stride = 1};
    check(fi_av_set(node.av.get(), &attributes, out(set), nullptr));
    Owned<fid_mc> group;
    check(fi_join_collective(node.ep(), FI_ADDR_NOTAVAIL, set.get(), 0, out(group), nullptr));
    expect_event(eq.get(), FI_JOIN_COMPLETE);

    float value = 0;
    check(fi_broadcast(node.ep(), &value, 1, nullptr, fi_mc_addr(group.get()), 0, FI_FLOAT, 0, &value));
    node.finish(node.start(
        [&](Operation context) { return fi_barrier(node.ep(), fi_mc_addr(group.get()), context); }));
    EXPECT_EQ(node.pending(), 0U);
}

} // namespace
} // namespace ibx::test
