// Several threads on one endpoint, on one domain, and each on its own.
#include "cases/common.h"

#include <atomic>

namespace ibx::test {
namespace {

constexpr Options kShared{.threading = FI_THREAD_SAFE};

// The context of an operation whose entry any thread may take.
struct Mailbox {
    Completion entry{};
    std::atomic<int> deliveries = 0;

    const Completion& await(Node& node) {
        wait_until("the entry is taken by some thread", [&] {
            while (const auto taken = read_entry(node.cq.get())) {
                auto& box = *static_cast<Mailbox*>(taken->op_context);
                box.entry = *taken;
                ++box.deliveries;
            }
            return deliveries > 0;
        });
        require(deliveries == 1 && entry.err == 0, "the operation succeeds, once");
        return entry;
    }
};

// https://github.com/ofiwg/libfabric/issues/4644
TEST(FieldThreads, EightThreadsShareAnEndpointAndItsQueue) {
    Pair pair(kShared);
    in_threads(8, [&](size_t tag) {
        Node& sender = tag % 2 == 0 ? pair.a : pair.b;
        Node& receiver = tag % 2 == 0 ? pair.b : pair.a;
        const Driven driven[] = {Driven(sender.cq.get()), Driven(receiver.cq.get())};
        for (size_t turn = 0; turn < scaled(6, 36, 1800); ++turn) {
            const size_t size = size_t{8} << (turn * 5 + tag) % 18;
            const Payload message(size, tag + turn);
            Payload buffer(size);
            Mailbox sent;
            Mailbox received;
            post([&] {
                return fi_tsend(sender.ep(), message.data(), size, sender.descriptor(message), 0, tag, &sent);
            });
            post([&] {
                return fi_trecv(receiver.ep(), buffer.data(), size, receiver.descriptor(buffer), 0, tag, 0,
                                &received);
            });
            require(received.await(receiver).len == size, "the whole message arrives");
            sent.await(sender);
            check_pattern(buffer, tag + turn);
        }
    });
}

TEST(Threads, OpenUseAndCloseObjectsOfOneDomainTogether) {
    Node target(kShared);
    Node first(kShared);
    const Address name = target.name();
    in_threads(4, [&](size_t index) {
        const Driven driven(target.cq.get());
        for (size_t turn = 0; turn < scaled(2, 8, 500); ++turn) {
            Node node(first.domain, kShared);
            const Window window(target, kLarge, index + turn);
            Payload buffer(kLarge);
            node.finish(node.read(node.insert(name), buffer, window.remote));
            check_pattern(buffer, index + turn);
        }
    });
}

TEST(Threads, EachOpenADomainOfTheirOwn) {
    const Setting no_direct_peer("IBX_TEST_PEER_LINK", nullptr); // threads share FI_IBX_LINK
    in_threads(4, [](size_t index) {
        for (size_t turn = 0; turn < scaled(1, 4, 200); ++turn) {
            Pair pair({.type = index % 2 == 0 ? FI_EP_RDM : FI_EP_MSG});
            pair.warm_up();
            exchange(pair.a, pair.to_b, pair.b, kLarge);
        }
    });
}

TEST(Threads, MayTakeTurnsWithASingleThreadedDomain) {
    Pair pair;
    for (int turn = 0; turn < 4; ++turn) {
        in_threads(1, [&](size_t) {
            const Driven driven[] = {Driven(pair.a.cq.get()), Driven(pair.b.cq.get())};
            exchange(pair.a, pair.to_b, pair.b, kLarge);
        });
        pair.warm_up();
    }
}

TEST(ControlThreads, NeedNoCareEvenUnderThreadDomain) {
    Node node({.threading = FI_THREAD_DOMAIN});
    const Address name = node.name();
    in_threads(3, [&](size_t role) {
        Bytes memory(kSmall);
        for (size_t turn = 0; turn < scaled(50, 1000, 100000); ++turn) {
            Owned<fid_mr> region;
            if (role == 0) {
                fi_cq_read(node.cq.get(), nullptr, 0);
                continue;
            }
            check(fi_mr_reg(node.domain->domain.get(), memory.data(), kSmall, FI_REMOTE_READ, 0, 0, 0,
                            out(region), nullptr));
            fi_addr_t address = node.insert(name);
            check(fi_av_remove(node.av.get(), &address, 1, 0));
        }
    });
    EXPECT_EQ(node.insert(name), 0U);
}

} // namespace
} // namespace ibx::test
