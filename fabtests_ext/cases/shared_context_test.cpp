// fi_srx_context(): receives that several endpoints draw on.
#include "cases/common.h"

namespace ibx::test {
namespace {

constexpr Options kUntagged{.caps = FI_MSG};

// Two endpoints of one domain on one context, and a client that can reach both.
struct Rig {
    Rig() {
        check(fi_srx_context(domain->domain.get(), domain->info->rx_attr, out(context), nullptr));
        for (size_t i = 0; i < 2; ++i) {
            members[i].emplace(domain, Options{.caps = FI_MSG, .enable = false});
            check(fi_ep_bind(members[i]->ep(), &context->fid, 0));
            check(fi_enable(members[i]->ep()));
            addresses[i] = client.insert(members[i]->name());
        }
    }

    static Info sharing_info(const Options& options = kUntagged) {
        const Info hints = hints_for(options);
        hints->caps = FI_MSG;
        hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
        return first_info(hints.get());
    }

    // The buffer is its own context.
    void receive(Bytes& buffer) const {
        check(fi_recv(context.get(), buffer.data(), buffer.size(), nullptr, FI_ADDR_UNSPEC, &buffer));
    }

    Operation send(size_t member, const Bytes& message) {
        return client.start([&](Operation operation) {
            return fi_send(client.ep(), message.data(), message.size(), nullptr, addresses[member],
                           operation);
        });
    }

    void send_early(size_t member, const Bytes& message) {
        const uint64_t before = members[member]->statistic("unexpected_messages");
        send(member, message);
        wait_until("the message", [&] { return members[member]->statistic("unexpected_messages") > before; });
    }

    std::shared_ptr<Domain> domain = std::make_shared<Domain>(sharing_info());
    Owned<fid_ep> context;
    std::optional<Node> members[2];
    fi_addr_t addresses[2];
    Node client{kUntagged};
};

TEST(SharedContext, TheOldestReceiveGoesToWhicheverEndpointGetsAMessage) {
    Rig rig;
    for (const size_t size : {size_t{8}, size_t{12'000}, size_t{300'000}}) {
        Bytes buffers[] = {blank(size), blank(size), blank(size)};
        for (Bytes& buffer : buffers) rig.receive(buffer);
        for (size_t i = 0; i < 3; ++i) {
            const Bytes message = pattern(size, i);
            rig.client.finish(rig.send(i % 2, message));
            EXPECT_EQ(rig.members[i % 2]->finish(&buffers[i]).len, size);
            check_pattern(buffers[i], i);
        }
    }
}

TEST(SharedContext, EndpointsWithEarlyMessagesTakeTurns) {
    Rig rig;
    const Bytes messages[] = {pattern(64, 0), pattern(64, 1), pattern(64, 2)};
    rig.send_early(0, messages[0]);
    rig.send_early(0, messages[2]);
    rig.send_early(1, messages[1]);
    for (size_t i = 0; i < 3; ++i) {
        Bytes buffer = blank(64);
        rig.receive(buffer);
        rig.members[i % 2]->finish(&buffer);
        check_pattern(buffer, i);
    }
}

TEST(SharedContext, ReceivesOutliveAnEndpointAndCanBeCancelled) {
    Rig rig;
    Bytes cancelled = blank(8), kept = blank(8);
    rig.receive(cancelled);
    rig.receive(kept);
    rig.members[0].reset();
    check(fi_cancel(&rig.context->fid, &cancelled));
    EXPECT_EQ(rig.members[1]->outcome(&cancelled).err, FI_ECANCELED);

    const Bytes message = pattern(8, 1);
    rig.client.finish(rig.send(1, message));
    rig.members[1]->finish(&kept);
    check_pattern(kept, 1);
}

// Its sender is stopped, so that the receive is matched and cannot finish.
TEST(SharedContextBetweenProcesses, AReceiveEndsThoughTheEndpointThatTookItCloses) {
    const Setting frames("FI_IBX_RENDEZVOUS", "copy");
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "200ms");
    Rig rig;
    Node& member = *rig.members[0];
    Partner sender(member, kUntagged, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        const Bytes message = pattern(kLarge, 1);
        node.start([&](Operation operation) {
            return fi_send(node.ep(), message.data(), message.size(), nullptr, parent, operation);
        });
        pipe.await();
    });
    wait_until("the message", [&] { return member.statistic("unexpected_messages") > 0; });
    sender.stop();
    Bytes buffer = blank(kLarge);
    rig.receive(buffer);
    check(try_close(member.endpoint));
    EXPECT_EQ(member.outcome(&buffer).err, FI_ECANCELED);
    expect_quiet(member);
    sender.kill();
}

// A connection to a client that has sent one large message and is stopped. The injects that wait for it make
// the connection drain in the background, once it is closed or shut down.
class LingeringBetweenProcesses : public testing::Test {
protected:
    LingeringBetweenProcesses() {
        const Domain& domain = *listener.domain;
        check(fi_srx_context(domain.domain.get(), domain.info->rx_attr, out(context), nullptr));
        member = listener.endpoint_for(expect_event(listener.eq.get(), FI_CONNREQ));
        check(fi_ep_bind(member->ep(), &context->fid, 0));
        check(fi_enable(member->ep()));
        check(fi_accept(member->ep(), nullptr, 0));
        wait_until("the message", [&] { return member->statistic("unexpected_messages") > 0; });
        client.stop();
        check(fi_recv(context.get(), buffer.data(), buffer.size(), nullptr, 0, &buffer));
        for (int count = 0; count < 500; ++count)
            post([&] { return fi_inject(member->ep(), nullptr, 0, 0); });
    }

    void let_the_client_finish() {
        client.resume();
        client.join();
        expect_quiet(*member);
        EXPECT_TRUE(is_blank(buffer));
    }

    static constexpr Options kConnected{.type = FI_EP_MSG, .caps = FI_MSG};
    const Setting frames{"FI_IBX_RENDEZVOUS", "copy"};
    Listener listener{{.type = FI_EP_MSG, .caps = FI_MSG, .enable = false}, Rig::sharing_info(kConnected)};
    Child client{[name = listener.name()](Pipe&) {
        Node node(kConnected);
        connect(node, name);
        const Bytes message = pattern(kLarge, 1);
        check(fi_send(node.ep(), message.data(), message.size(), nullptr, 0, nullptr));
        wait_until("the injects", [&] { return node.statistic("unexpected_messages") > 0; });
        fi_inject(node.ep(), nullptr, 0, 0); // follows the shutdown, unless the connection has ended
        expect_event(node.eq.get(), FI_SHUTDOWN);
    }};
    Bytes buffer = blank(kLarge);
    Owned<fid_ep> context;
    std::unique_ptr<Node> member;
};

TEST_F(LingeringBetweenProcesses, EndsTheSharedReceiveThatItHasTaken) {
    check(try_close(member->endpoint));
    EXPECT_EQ(member->outcome(&buffer).err, FI_ECANCELED);
    let_the_client_finish();
}

TEST_F(LingeringBetweenProcesses, TakesNoFurtherSharedReceive) {
    check(fi_recv(context.get(), nullptr, 0, nullptr, 0, &context));
    check(fi_shutdown(member->ep(), 0));
    EXPECT_EQ(member->outcome(&buffer).err, FI_ECANCELED);
    let_the_client_finish();
    check(fi_cancel(&context->fid, &context));
    EXPECT_EQ(member->outcome(&context).err, FI_ECANCELED);
}

TEST(SharedContext, ANullBufferHasNoRoom) {
    Rig rig;
    check(fi_recv(rig.context.get(), nullptr, 256, nullptr, FI_ADDR_UNSPEC, &rig));
    const Bytes message = pattern(8, 1);
    rig.client.finish(rig.send(0, message));
    EXPECT_EQ(rig.members[0]->outcome(&rig).err, FI_ETRUNC);
}

TEST(SharedContext, MisuseIsRefused) {
    Rig rig;
    EXPECT_EQ(try_close(rig.context), -FI_EBUSY);
    EXPECT_EQ(fi_recv(rig.members[0]->ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr), -FI_EOPNOTSUPP);

    const Info hints = hints_for({});
    hints->caps = FI_TAGGED;
    hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    Info info;
    EXPECT_EQ(fi_getinfo(kApiVersion, nullptr, nullptr, 0, hints.get(), out(info)), -FI_ENODATA);
}

TEST(SharedContext, NoAttributeIsIgnored) {
    Rig rig;
    fid_domain* domain = rig.domain->domain.get();
    Owned<fid_ep> other;
    fi_rx_attr multiple{.op_flags = FI_MULTI_RECV};
    EXPECT_EQ(fi_srx_context(domain, &multiple, out(other), nullptr), -FI_ENOSYS);
    fi_rx_attr scattered{.iov_limit = 9};
    EXPECT_EQ(fi_srx_context(domain, &scattered, out(other), nullptr), -FI_EINVAL);
    fi_rx_attr with_rma{.caps = FI_MSG | FI_RMA};
    check(fi_srx_context(domain, &with_rma, out(other), nullptr));
    size_t value = 0;
    EXPECT_EQ(fi_setopt(&rig.context->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, sizeof value),
              -FI_ENOPROTOOPT);
    const fi_msg empty{};
    EXPECT_EQ(fi_recvmsg(rig.context.get(), &empty, FI_TAGGED), -FI_EBADFLAGS);

    const Node unbound(rig.domain, {.enable = false});
    EXPECT_EQ(fi_enable(unbound.ep()), -FI_EOPBADSTATE);
}

TEST(SharedTransmitContext, EachMemberKeepsItsOwnNameAndReports) {
    const Options options{.threading = FI_THREAD_SAFE, .counted = FI_WRITE, .enable = false};
    const Info hints = hints_for(options);
    hints->ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT;
    const auto domain = std::make_shared<Domain>(first_info(hints.get()));
    EXPECT_EQ(domain->info->ep_attr->tx_ctx_cnt, FI_SHARED_CONTEXT);
    EXPECT_GT(domain->info->domain_attr->max_ep_stx_ctx, 1U);
    Owned<fid_stx> context, refused;
    check(fi_stx_context(domain->domain.get(), domain->info->tx_attr, out(context), nullptr));
    fi_tx_attr greedy{.inject_size = kLarge};
    EXPECT_EQ(fi_stx_context(domain->domain.get(), &greedy, out(refused), nullptr), -FI_EINVAL);

    Node target;
    std::optional<Node> members[2];
    for (uint64_t i = 0; i < 2; ++i) {
        Node& member = members[i].emplace(domain, options);
        check(fi_ep_bind(member.ep(), &context->fid, 0));
        EXPECT_EQ(fi_ep_bind(member.ep(), &context->fid, 0), -FI_EINVAL);
        check(fi_enable(member.ep()));
        const Window window(target, kLarge);
        const Bytes bytes = pattern(kLarge, i);
        member.finish(member.write(member.insert(target.name()), bytes, window.remote, FI_DELIVERY_COMPLETE));
        check_pattern(window.bytes, i);
        exchange(target, target.insert(member.name()), member, kSmall);
    }
    for (std::optional<Node>& member : members) {
        expect_count(member->counter(FI_WRITE), 1);
        EXPECT_EQ(try_close(context), -FI_EBUSY);
        member.reset();
    }
    EXPECT_EQ(try_close(context), 0);
}

} // namespace
} // namespace ibx::test
