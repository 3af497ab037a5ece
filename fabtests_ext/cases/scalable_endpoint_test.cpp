// fi_scalable_ep(): several transmit and receive contexts at one address.
#include "cases/common.h"

#include <future>
#include <set>
#include <thread>

namespace ibx::test {
namespace {

constexpr size_t kContexts = 3;
constexpr int kContextBits = 2;
constexpr Options kAnySource{.more_caps = FI_SOURCE | FI_NAMED_RX_CTX, .threading = FI_THREAD_SAFE};
constexpr Options kDirected{.more_caps = FI_DIRECTED_RECV, .threading = FI_THREAD_SAFE};

fi_addr_t at(fi_addr_t address, size_t context) { return fi_rx_addr(address, int(context), kContextBits); }

// The two contexts of one index, and their queue.
struct Contexts {
    Completion next() const {
        std::optional<Completion> entry;
        wait_until("an entry", [&] { return (entry = read_entry(cq.get())).has_value(); });
        return *entry;
    }
    void send(fi_addr_t to, const Bytes& message, uint64_t tag) const {
        post([&] { return fi_tsend(tx.get(), message.data(), message.size(), nullptr, to, tag, nullptr); });
    }
    void receive(Bytes& buffer, uint64_t tag, fi_addr_t from = FI_ADDR_UNSPEC) const {
        check(fi_trecv(rx.get(), buffer.data(), buffer.size(), nullptr, from, tag, 0, &buffer));
    }
    void write(fi_addr_t to, const Bytes& bytes, Remote remote, std::optional<uint64_t> data = {}) const {
        post([&] {
            return data ? fi_writedata(tx.get(), bytes.data(), bytes.size(), nullptr, *data, to,
                                       remote.address, remote.key, nullptr)
                        : fi_write(tx.get(), bytes.data(), bytes.size(), nullptr, to, remote.address,
                                   remote.key, nullptr);
        });
    }

    Owned<fid_cq> cq;
    Owned<fid_cntr> writes; // of its peers
    Owned<fid_ep> tx;
    Owned<fid_ep> rx;
    std::optional<Driven> driven;
};

struct Scalable {
    explicit Scalable(const Options& options, size_t opened = kContexts, size_t receivers = kContexts)
        : domain(info_for(options, receivers)) {
        fi_av_attr attributes{.type = FI_AV_TABLE, .rx_ctx_bits = kContextBits};
        check(fi_av_open(domain.domain.get(), &attributes, out(av), nullptr));
        check(fi_scalable_ep(domain.domain.get(), domain.info.get(), out(ep), nullptr));
        check(fi_scalable_ep_bind(ep.get(), &av->fid, 0));
        check(fi_enable(ep.get()));
        for (size_t index = 0; index < opened; ++index) open(index);
    }

    static Info info_for(const Options& options, size_t receivers) {
        const Info hints = hints_for(options);
        if ((options.more_caps & FI_DIRECTED_RECV) == 0) hints->caps &= ~FI_DIRECTED_RECV;
        hints->ep_attr->tx_ctx_cnt = kContexts;
        hints->ep_attr->rx_ctx_cnt = receivers;
        return first_info(hints.get());
    }

    void open(size_t index) {
        open_transmit(index);
        open_receive(index);
    }
    void open_transmit(size_t index) {
        Contexts& pair = contexts[index];
        fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED};
        check(fi_tx_context(ep.get(), int(index), nullptr, out(pair.tx), nullptr));
        check(fi_cq_open(domain.domain.get(), &attributes, out(pair.cq), nullptr));
        check(fi_ep_bind(pair.tx.get(), &pair.cq->fid, FI_TRANSMIT));
        check(fi_enable(pair.tx.get()));
        pair.driven.emplace(pair.cq.get());
    }
    void open_receive(size_t index, bool counts_writes = false) {
        Contexts& pair = contexts[index];
        check(fi_rx_context(ep.get(), int(index), nullptr, out(pair.rx), nullptr));
        check(fi_ep_bind(pair.rx.get(), &pair.cq->fid, FI_RECV));
        if (counts_writes) {
            pair.writes = domain.open_counter();
            check(fi_ep_bind(pair.rx.get(), &pair.writes->fid, FI_REMOTE_WRITE));
        }
        check(fi_enable(pair.rx.get()));
    }

    [[nodiscard]] Address name() const { return Address::of(&ep->fid); }
    fi_addr_t insert(const Address& address) const {
        fi_addr_t index = FI_ADDR_NOTAVAIL;
        check(fi_av_insert(av.get(), &address.storage, 1, &index, 0, nullptr));
        return index;
    }
    const Contexts& operator[](size_t index) const { return contexts[index]; }

    Domain domain;
    Owned<fid_av> av;
    Owned<fid_ep> ep;
    Contexts contexts[kContexts];
};

// Gives the source that the receiver's entry names.
fi_addr_t transfer(const Contexts& sender, fi_addr_t to, const Contexts& receiver, size_t size,
                   fi_addr_t from = FI_ADDR_UNSPEC) {
    const Bytes message = pattern(size, to);
    Bytes buffer(size);
    receiver.receive(buffer, 1, from);
    sender.send(to, message, 1);
    const Completion first = sender.next(), second = receiver.next();
    require(first.err == 0 && second.err == 0, "both succeed");
    check_pattern(buffer, to);
    return (first.flags & FI_RECV ? first : second).source;
}

TEST(ScalableEndpoint, EveryContextReachesEveryOtherAndIsKnownByTheOneAddress) {
    const Scalable a(kAnySource), b(kAnySource);
    const fi_addr_t to_self = a.insert(a.name()), to_b = a.insert(b.name());
    b.insert(vacated_address());
    const fi_addr_t to_a = b.insert(a.name());
    for (size_t from = 0; from < kContexts; ++from) {
        for (size_t to = 0; to < kContexts; ++to) {
            EXPECT_EQ(transfer(a[from], at(to_b, to), b[to], (from + to) % 2 ? kSmall : kLarge), to_a);
            EXPECT_EQ(transfer(b[to], at(to_a, from), a[from], kSmall), to_b);
            EXPECT_EQ(transfer(a[from], at(to_self, to), a[to], kSmall), to_self);
        }
    }
    const std::string link = variable("FI_IBX_LINK");
    if (link == "shm" || link == "verbs") {
        EXPECT_NE(dump(a[2].tx.get()).find(" link=" + link), std::string::npos);
    }
}

TEST(ScalableEndpoint, ASourceIsKnownOnceItIsInsertedAndNoLongerOnceItIsRemoved) {
    const Scalable a(kAnySource), b(kAnySource);
    const fi_addr_t to_b = at(a.insert(b.name()), 1);
    EXPECT_EQ(transfer(a[2], to_b, b[1], kSmall), FI_ADDR_NOTAVAIL);
    fi_addr_t to_a = b.insert(a.name());
    EXPECT_EQ(transfer(a[2], to_b, b[1], kSmall), to_a);
    check(fi_av_remove(b.av.get(), &to_a, 1, 0));
    b.insert(vacated_address());
    EXPECT_EQ(transfer(a[2], to_b, b[1], kSmall), FI_ADDR_NOTAVAIL);
}

TEST(ScalableEndpoint, WithDirectedReceivesMessagesKeepToTheirIndex) {
    const Scalable a(kDirected), b(kDirected), other(kDirected, 0);
    const fi_addr_t to_b = a.insert(b.name()), to_other = b.insert(other.name()), to_a = b.insert(a.name());
    Bytes never(kSmall);
    b[2].receive(never, 1, to_other);
    transfer(a[2], at(to_b, 2), b[2], kSmall, to_a);
    transfer(a[2], at(to_b, 2), b[2], kLarge, at(to_a, 2));
    EXPECT_EQ(fi_tinject(a[2].tx.get(), nullptr, 0, at(to_b, 1), 1), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_tinject(a[2].tx.get(), nullptr, 0, to_b, 1), -FI_EOPNOTSUPP);
}

TEST(ScalableEndpoint, TalksWithAPlainOneWhichHasOnlyContextZero) {
    const Scalable scalable(kAnySource);
    Node plain;
    const fi_addr_t to_plain = scalable.insert(plain.name());
    const Window window(plain, kLarge, 3);
    Bytes buffer(kLarge);
    const auto read = [&](fi_addr_t from) {
        post([&] {
            return fi_read(scalable[1].tx.get(), buffer.data(), kLarge, nullptr, from, window.remote.address,
                           window.remote.key, nullptr);
        });
        return scalable[1].next().err;
    };
    EXPECT_EQ(read(at(to_plain, 1)), FI_ECONNREFUSED);
    EXPECT_EQ(read(to_plain), 0);
    check_pattern(buffer, 3);

    scalable[0].receive(buffer, 1);
    const Bytes message = pattern(kSmall, 4);
    plain.finish(plain.send(plain.insert(scalable.name()), message, 1));
    EXPECT_EQ(scalable[0].next().len, kSmall);
}

TEST(ScalableEndpoint, AMessageWaitsForItsContextToBeOpenedButNotForOneThatCannotBe) {
    const Scalable a(kAnySource, 1);
    Scalable b(kAnySource, 0);
    const fi_addr_t to_b = a.insert(b.name());
    const Bytes message = pattern(kSmall, 1);
    a[0].send(at(to_b, 1), message, 1);
    a[0].send(at(to_b, kContexts), message, 1);
    EXPECT_EQ(a[0].next().err, FI_ECONNREFUSED);
    b.open(1);
    Bytes buffer(kSmall);
    b[1].receive(buffer, 1);
    EXPECT_EQ(b[1].next().err, 0);
    check_pattern(buffer, 1);
}

// Polls for long enough that a peer which answers would have done so.
bool stays_empty(const Contexts& polled, const Contexts& also_polled) {
    for (int turn = 0; turn < 100; ++turn, std::this_thread::sleep_for(1ms)) {
        if (read_entry(polled.cq.get()) || read_entry(also_polled.cq.get())) return false;
    }
    return true;
}

TEST(ScalableEndpoint, AWriteWaitsForAReceiveContextThatIsOpenedAfterItsPartnerIsEnabled) {
    const Scalable a(kAnySource, 1);
    Scalable b(kAnySource, 0);
    b.open_transmit(0);
    Bytes memory(kSmall);
    const Region region = b.domain.expose(memory);
    const Bytes bytes = pattern(kSmall, 1);
    a[0].write(a.insert(b.name()), bytes, region.remote, 42);
    ASSERT_TRUE(stays_empty(a[0], b[0]));
    b.open_receive(0);
    EXPECT_EQ(b[0].next().data, 42U);
    EXPECT_EQ(a[0].next().err, 0);
    check_pattern(memory, 1);
}

constexpr Options kEitherKeys[] = {
    {.more_caps = FI_NAMED_RX_CTX, .threading = FI_THREAD_SAFE},
    {.more_caps = FI_NAMED_RX_CTX | FI_RMA_EVENT, .mr_mode = kApplicationKeys, .threading = FI_THREAD_SAFE}};

TEST(ScalableEndpoint, WritesWaitForTheReceiveContextOfAnIndexThatHasCalledTheirInitiator) {
    for (const Options& options : kEitherKeys) {
        Scalable a(options, 1), b(options, 0);
        b.open_transmit(0);
        const fi_addr_t to_b = a.insert(b.name()), to_a = b.insert(a.name());
        transfer(b[0], to_a, a[0], kSmall);
        Bytes memory = blank(kSmall);
        const Region region = b.domain.expose(memory);
        const Bytes bytes = pattern(kSmall, 1);
        a[0].write(to_b, bytes, region.remote);
        a[0].write(to_b, bytes, region.remote, 42);
        ASSERT_TRUE(stays_empty(a[0], b[0]));
        EXPECT_NE(dump(a[0].tx.get()).find("to enable its receive context"), std::string::npos);
        transfer(b[0], to_a, a[0], kLarge); // their initiator still answers

        b.open_receive(0, true);
        EXPECT_EQ(b[0].next().data, 42U);
        EXPECT_EQ(a[0].next().err, 0);
        EXPECT_EQ(a[0].next().err, 0);
        expect_count(b[0].writes.get(), 2);
        check_pattern(memory, 1);
    }
}

TEST(ScalableEndpoint, ALongWaitForAReceiveContextIsLoggedOnce) {
    const Setting timeout("FI_IBX_CONNECT_TIMEOUT", "500ms");
    Scalable a(kAnySource, 1), b(kAnySource, 0);
    b.open_transmit(0);
    const LogCapture log;
    const Bytes message = pattern(kSmall, 1);
    a[0].send(a.insert(b.name()), message, 1);
    wait_until("the line", [&] { return !log.lines_with("receive context has not been enabled").empty(); });
    ASSERT_TRUE(stays_empty(a[0], b[0]));
    EXPECT_EQ(log.lines_with("receive context has not been enabled").size(), 1U);
    b.open_receive(0);
    EXPECT_EQ(a[0].next().err, 0);
}

TEST(ScalableEndpoint, AClosedReceiveContextRefusesAllAndItsSuccessorCountsAll) {
    for (const Options& options : kEitherKeys) {
        Scalable a(options, 1), b(options, 1);
        const fi_addr_t to_b = a.insert(b.name()), to_a = b.insert(a.name());
        Bytes memory = blank(kSmall);
        const Region region = b.domain.expose(memory);
        const Bytes bytes = pattern(kSmall, 1), refused = pattern(kSmall, 2);
        const auto write_a_few = [&] { // the later ones have learned the key
            for (int turn = 0; turn < 3; ++turn) {
                a[0].write(to_b, bytes, region.remote);
                EXPECT_EQ(a[0].next().err, 0);
            }
        };
        write_a_few();

        b.contexts[0].rx.reset();
        check(fi_tinject(a[0].tx.get(), nullptr, 0, to_b, 1));
        ASSERT_EQ(a[0].next().err, FI_ECONNREFUSED);
        a[0].write(to_b, refused, region.remote, 42);
        EXPECT_EQ(a[0].next().err, FI_ECONNREFUSED);
        check_pattern(memory, 1);

        b.open_receive(0, true);
        transfer(b[0], to_a, a[0], kSmall); // behind the news that it is open
        write_a_few();
        expect_count(b[0].writes.get(), 3);
    }
}

TEST(ScalableEndpoint, AWriteThatCrossesTheCloseOfItsReceiveContextIsCountedOrFails) {
    constexpr size_t kWrites = 24;
    for (const Options& options : kEitherKeys) {
        Scalable a(options, 1), b(options, 0);
        b.open_transmit(0);
        b.open_receive(0, true);
        const fi_addr_t to_b = a.insert(b.name());
        Bytes memory = blank(kLarge);
        const Region region = b.domain.expose(memory);
        const Bytes small = pattern(kSmall, 1), large = pattern(kLarge, 1);
        a[0].write(to_b, small, region.remote);
        ASSERT_EQ(a[0].next().err, 0);

        for (size_t turn = 0; turn < kWrites; ++turn)
            a[0].write(to_b, turn % 2 ? small : large, region.remote);
        b.contexts[0].rx.reset();
        uint64_t written = 1;
        for (size_t turn = 0; turn < kWrites; ++turn) {
            const int error = a[0].next().err;
            EXPECT_TRUE(error == 0 || error == FI_ECONNREFUSED) << error;
            written += error == 0;
        }
        EXPECT_EQ(fi_cntr_read(b[0].writes.get()), written);
    }
}

TEST(ScalableEndpoint, AReceiveContextThatClosesDiscardsWhatItHasClaimed) {
    Scalable a(kAnySource, 1), b(kAnySource, 1);
    const fi_addr_t to_b = a.insert(b.name());
    Bytes buffer = blank(kLarge);
    fi_context2 context{};
    const iovec whole{buffer.data(), buffer.size()};
    const auto receive = [&](uint64_t flags) {
        const fi_msg_tagged wanted{&whole, nullptr, 1, FI_ADDR_UNSPEC, 0, kAnyTag, &context, 0};
        check(fi_trecvmsg(b[0].rx.get(), &wanted, flags | FI_COMPLETION));
        return b[0].next();
    };
    const auto claim = [&] { wait_until("a claim", [&] { return receive(FI_PEEK | FI_CLAIM).err == 0; }); };
    const Bytes first = pattern(kLarge, 1), second = pattern(kLarge, 2);
    a[0].send(to_b, first, 1);
    a[0].send(to_b, second, 2);
    claim();
    b.contexts[0].rx.reset();

    b.open_receive(0);
    claim();
    ASSERT_EQ(receive(FI_CLAIM).tag, 2U);
    check_pattern(buffer, 2);
    EXPECT_EQ(a[0].next().err, 0);
    EXPECT_EQ(a[0].next().err, 0);
}

// Each side's call wins in one round or another.
TEST(ScalableEndpoint, ATransmitContextNeedsNoReceiveContextEvenIfItsCallCrossesAnother) {
    for (size_t round = 0; round < scaled(2, 8, 40); ++round) {
        Scalable a(kAnySource, 0), b(kAnySource, 1);
        a.open_transmit(0);
        const Bytes message = pattern(kSmall, round);
        b[0].send(b.insert(a.name()), message, 2);
        a[0].send(a.insert(b.name()), message, 1);
        EXPECT_EQ(a[0].next().err, 0);
        a.open_receive(0);
        EXPECT_EQ(b[0].next().err, 0);
    }
}

TEST(ScalableEndpoint, AnIndexWithNoReceiveContextSendsButRefusesCallers) {
    Scalable a(kAnySource, 1, 1), b(kAnySource, 2);
    a.open_transmit(2);
    const Bytes message = pattern(kSmall, 1);
    b[1].send(at(b.insert(a.name()), 2), message, 1);
    EXPECT_EQ(b[1].next().err, FI_ECONNREFUSED);
    transfer(a[2], a.insert(b.name()), b[0], kLarge);
}

TEST(ScalableEndpoint, AnIndexWithNoReceiveContextAlsoRefusesThoseThatItHasCalled) {
    Scalable a(kAnySource, 0, 1), b(kAnySource, 1);
    a.open_transmit(2);
    const fi_addr_t to_a = at(b.insert(a.name()), 2), to_b = a.insert(b.name());
    for (const size_t size : {kSmall, kLarge}) {
        transfer(a[2], to_b, b[0], size);
        const Bytes message = pattern(size, 1);
        b[0].send(to_a, message, 1);
        ASSERT_EQ(b[0].next().err, FI_ECONNREFUSED);
    }
    check(fi_tinject(a[2].tx.get(), nullptr, 0, at(a.insert(a.name()), 2), 1));
    EXPECT_EQ(a[2].next().err, FI_ECONNREFUSED);
}

TEST(ScalableEndpoint, HasDirectedReceivesOnlyOnRequestAndWithAReceiveContextForEachIndex) {
    const Info hints = hints_for(kDirected);
    hints->ep_attr->tx_ctx_cnt = kContexts;
    fi_info* none = nullptr;
    EXPECT_EQ(fi_getinfo(FI_VERSION(1, 5), nullptr, nullptr, 0, hints.get(), &none), -FI_ENODATA);
    hints->caps = 0;
    EXPECT_EQ(first_info(hints.get())->caps & FI_DIRECTED_RECV, 0U);

    const Scalable directed(kDirected, 0);
    directed.domain.info->ep_attr->rx_ctx_cnt = 1;
    Owned<fid_ep> ep;
    EXPECT_EQ(fi_scalable_ep(directed.domain.domain.get(), directed.domain.info.get(), out(ep), nullptr),
              -FI_EINVAL);
}

TEST(ScalableEndpoint, EitherContextOfAnIndexOutlivesTheOther) {
    const Setting timeout("FI_IBX_CLOSE_TIMEOUT", "1s");
    Scalable a(kAnySource, 1), b(kAnySource, 1);
    const fi_addr_t to_b = a.insert(b.name()), to_a = b.insert(a.name());
    transfer(b[0], to_a, a[0], kSmall);
    Bytes buffer = blank(kSmall);
    a[0].receive(buffer, 9);
    b[0].send(to_a, pattern(kSmall, 8), 8);
    EXPECT_EQ(b[0].next().err, 0);
    a.contexts[0].rx.reset();
    b.contexts[0].tx.reset();
    transfer(a[0], to_b, b[0], kLarge);
    EXPECT_EQ(dump(a[0].tx.get()).find("posted receive"), std::string::npos);

    a.open_receive(0);
    a[0].receive(buffer, 8);
    EXPECT_EQ(a[0].next().err, 0);
    check_pattern(buffer, 8);

    // A send that nobody receives must let go of its memory.
    const Bytes unwanted = pattern(kLarge, 1);
    a[0].send(to_b, unwanted, 77);
    a.contexts[0].tx.reset();
    EXPECT_EQ(dump(a[0].rx.get()).find("send tag="), std::string::npos);
}

TEST(ScalableEndpoint, RefusesMisuse) {
    Scalable a(kAnySource, 1);
    Owned<fid_ep> ep;
    EXPECT_EQ(fi_tx_context(a.ep.get(), 0, nullptr, out(ep), nullptr), -FI_EBUSY);
    EXPECT_EQ(fi_rx_context(a.ep.get(), kContexts, nullptr, out(ep), nullptr), -FI_EINVAL);
    fi_tx_attr greedy{.inject_size = kLarge};
    EXPECT_EQ(fi_tx_context(a.ep.get(), 1, &greedy, out(ep), nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_endpoint(a.domain.domain.get(), a.domain.info.get(), out(ep), nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_scalable_ep_bind(a.ep.get(), &a[0].cq->fid, 0), -FI_EINVAL);
    EXPECT_EQ(fi_trecv(a[0].tx.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_tinject(a[0].rx.get(), nullptr, 0, 0, 0), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_tinject(a.ep.get(), nullptr, 0, 0, 0), -FI_ENOSYS);
    EXPECT_EQ(fi_tinject(a[0].tx.get(), nullptr, 0, at(0, 1), 0), -FI_EINVAL);
    check(fi_tx_context(a.ep.get(), 1, nullptr, out(ep), nullptr));
    EXPECT_EQ(fi_enable(ep.get()), -FI_ENOCQ);
    EXPECT_EQ(try_close(a.ep), -FI_EBUSY);
}

TEST(ScalableThreads, EachOpensAndUsesAnIndexOnAWorkerOfItsOwn) {
    const Setting workers("FI_IBX_WORKERS", "4");
    Scalable a(kDirected, 0), b(kDirected, 0);
    const fi_addr_t to_b = a.insert(b.name()), to_a = b.insert(a.name());
    in_threads(kContexts, [&](size_t index) {
        a.open(index);
        b.open(index);
        for (size_t turn = 0; turn < scaled(2, 20, 1000); ++turn) {
            transfer(a[index], at(to_b, index), b[index], turn % 2 ? kSmall : kLarge, to_a);
            transfer(b[index], at(to_a, index), a[index], kSmall, to_b);
        }
        a.contexts[index].driven.reset();
        b.contexts[index].driven.reset();
    });
    std::set<int> used;
    for (const Contexts& pair : a.contexts) used.insert(worker_of(pair.rx.get()));
    EXPECT_EQ(used.size(), kContexts);
}

TEST(ScalableThreads, ALargeMessageThatCrossesTheCloseOfItsReceiveContextIsReportedOrFails) {
    const Setting needs_its_sender("FI_IBX_RENDEZVOUS", "copy");
    const Setting no_background("FI_IBX_PROGRESS_INTERVAL", "1h");
    Scalable a(kAnySource, 1), b(kAnySource, 1);
    const fi_addr_t to_b = a.insert(b.name());
    transfer(a[0], to_b, b[0], kSmall);
    const Bytes message = pattern(8 * kMiB, 1);
    Bytes buffer = blank(message.size());
    b[0].receive(buffer, 1);
    auto closed = std::async(std::launch::async, [&] { b.contexts[0].rx.reset(); });
    std::this_thread::sleep_for(50ms); // the news is then on its way, and the sender has not polled for it
    a[0].send(to_b, message, 1);
    const int error = a[0].next().err;
    wait_until("the close", [&] { return closed.wait_for(0s) == std::future_status::ready; });

    const std::optional<Completion> report = read_entry(b[0].cq.get());
    ASSERT_EQ(error, report ? 0 : FI_ECONNREFUSED);
    if (!report) return;
    EXPECT_EQ(report->err, 0);
    check_pattern(buffer, 1);
}

} // namespace
} // namespace ibx::test
