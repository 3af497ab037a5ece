// libfabric's own collections: sets of addresses, poll sets, collective groups and event queues.
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>

#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

Owned<fid_av_set> open_set(const Node& node, fi_addr_t first, fi_addr_t last) {
    fi_av_set_attr attributes{.start_addr = first, .end_addr = last, .stride = 1};
    Owned<fid_av_set> set;
    check(fi_av_set(node.av.get(), &attributes, out(set), nullptr));
    return set;
}

void combine_sets(size_t count) {
    const Node node(kTagged);
    require(fi_av_insertsym(node.av.get(), "192.0.2.1", 1, "1", count, nullptr, 0, nullptr) == int(count),
            "the addresses are inserted");
    const auto all = open_set(node, 0, count - 1);
    const auto set = open_set(node, FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL);
    measure([&] {
        for (fi_addr_t address = 0; address < count; address += 2)
            check(fi_av_set_insert(set.get(), address));
        check(fi_av_set_union(set.get(), all.get()));
        check(fi_av_set_intersect(set.get(), all.get()));
        check(fi_av_set_diff(all.get(), set.get()));
        for (fi_addr_t address = 0; address < count; ++address) check(fi_av_set_remove(set.get(), address));
    });
    require(fi_av_set_remove(all.get(), 0) == -FI_EINVAL, "the difference is empty");
}

void fill_and_empty_a_poll_set(size_t count) {
    const auto domain = open_domain();
    std::vector<Owned<fid_cntr>> counters(count);
    for (auto& counter : counters) counter = domain->open_counter(FI_WAIT_NONE);
    Owned<fid_poll> set;
    fi_poll_attr attributes{};
    check(fi_poll_open(domain->domain.get(), &attributes, out(set)));
    measure([&] {
        for (const auto& counter : counters) check(fi_poll_add(set.get(), &counter->fid, 0));
        for (const auto& counter : counters) check(fi_poll_del(set.get(), &counter->fid, 0));
    });
}

// Each group leaves its FI_JOIN_COMPLETE unread, for closing to drop.
void close_groups(size_t count) {
    Node node({.more_caps = FI_COLLECTIVE, .enable = false});
    fi_eq_attr attributes{};
    check(fi_eq_open(node.domain->fabric.get(), &attributes, out(node.eq), nullptr));
    check(fi_ep_bind(node.ep(), &node.eq->fid, 0));
    check(fi_enable(node.ep()));
    node.insert(node.name());
    const auto set = open_set(node, 0, 0);
    std::vector<Owned<fid_mc>> groups(count);
    for (auto& group : groups) {
        check(fi_join_collective(node.ep(), FI_ADDR_NOTAVAIL, set.get(), 0, out(group), nullptr));
        check(fi_barrier(node.ep(), fi_mc_addr(group.get()), nullptr));
        collect(node, node, 1);
    }
    measure([&] {
        for (auto& group : groups) check(try_close(group));
    });
}

} // namespace

void add_sets(Patterns& patterns) {
    patterns.insert(patterns.end(),
                    {{"sets: combine address sets", Pattern::messages, combine_sets},
                     {"sets: fill and empty a poll set", Pattern::messages, fill_and_empty_a_poll_set},
                     {"sets: close groups whose events are unread", Pattern::messages, close_groups}});
}

} // namespace ibx::growth
