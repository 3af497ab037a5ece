// Remote reads and writes, under every way of naming remote memory.
#include "cases/common.h"

namespace ibx::test {
namespace {

struct Mode {
    const char* name;
    fi_ep_type type;
    int mr_mode;
};

struct Rma : testing::TestWithParam<Mode> {
    Options options{.type = GetParam().type, .more_caps = FI_FENCE, .mr_mode = GetParam().mr_mode};
};

std::vector<Mode> modes() {
    std::vector<Mode> all{{"ProviderKeys", FI_EP_RDM, kProviderKeys},
                          {"ApplicationKeysAndAddressesOnMsg", FI_EP_MSG, FI_MR_VIRT_ADDR},
                          {"ApplicationKeys", FI_EP_RDM, kApplicationKeys},
                          {"ProviderKeysAndOffsetsOnMsg", FI_EP_MSG, FI_MR_PROV_KEY}};
    if (!thorough()) all.resize(2);
    return all;
}
INSTANTIATE_TEST_SUITE_P(, Rma, testing::ValuesIn(modes()),
                         [](const auto& mode) { return std::string(mode.param.name); });

constexpr size_t kMargin = 13;

TEST_P(Rma, EverySizeIsWrittenAndReadInPlace) {
    Pair pair(options);
    for (const size_t size : telling_sizes()) {
        SCOPED_TRACE(size);
        const Window window(pair.b, size + 2 * kMargin);
        const Payload bytes(size, size);
        EXPECT_EQ(pair.a.finish(pair.a.write(pair.to_b, bytes, window.remote + kMargin, FI_DELIVERY_COMPLETE))
                      .flags,
                  FI_RMA | FI_WRITE);
        check_pattern(flushed(window.bytes).subspan(kMargin, size), size);
        EXPECT_TRUE(is_blank(View(window.bytes).first(kMargin)) &&
                    is_blank(View(window.bytes).last(kMargin)));

        Payload buffer(size);
        EXPECT_EQ(pair.a.finish(pair.a.read(pair.to_b, buffer, window.remote + kMargin)).flags,
                  FI_RMA | FI_READ);
        check_pattern(buffer, size);
    }
    expect_quiet(pair.b);
}

TEST_P(Rma, EveryCallWorks) {
    options.tx_flags = FI_DELIVERY_COMPLETE;
    Pair pair(options);
    fid_ep* ep = pair.a.ep();
    const fi_addr_t to = pair.to_b;
    constexpr size_t kSize = 1024;
    const Window window(pair.b, kSize);
    const uint64_t address = window.remote.address;
    const uint64_t key = window.remote.key;
    const auto run = [&](const std::function<long(Operation)>& call) { pair.a.finish(pair.a.start(call)); };

    Payload bytes(kSize, 1);
    void* descriptor = pair.a.descriptor(bytes);
    run([&](Operation context) {
        return fi_write(ep, bytes.data(), kSize, descriptor, to, address, key, context);
    });
    const Scattered scattered(kSize, 8);
    run([&](Operation context) {
        return fi_readv(ep, scattered.iov(), pair.a.descriptors(scattered), 8, to, address, key, context);
    });
    check_pattern(scattered.gather(), 1);

    const Scattered gathered(pattern(kSize, 2), 8);
    run([&](Operation context) {
        return fi_writev(ep, gathered.iov(), pair.a.descriptors(gathered), 8, to, address, key, context);
    });
    run([&](Operation context) {
        return fi_read(ep, bytes.data(), kSize, descriptor, to, address, key, context);
    });
    check_pattern(bytes, 2);

    Payload injected(kSize, 3, Use::inject);
    post([&] { return fi_inject_write(ep, injected.data(), kSize, to, address, key); });
    fill(injected, 4);
    wait_until("the inject lands", [&] { return has_pattern(flushed(window.bytes), 3); });

    fill(bytes, 4);
    Operation written = pair.a.write(to, bytes, window.remote, FI_INJECT | FI_DELIVERY_COMPLETE);
    fill(bytes, 5);
    pair.a.finish(written);
    check_pattern(flushed(window.bytes), 4);
    expect_quiet(pair.a);
}

TEST_P(Rma, IovecsOnBothSidesMaySpanRegions) {
    Pair pair(options);
    for (const size_t third : {size_t{100}, 50 * kKiB}) {
        const Window first(pair.b, 3 * third);
        const Window second(pair.b, third);
        const fi_rma_iov ranges[] = {{first.remote.address + 2 * third, third, first.remote.key},
                                     {second.remote.address, third, second.remote.key},
                                     {first.remote.address, third, first.remote.key}};
        const Bytes bytes = pattern(3 * third, 1);
        const Scattered source(bytes, 5);
        fi_msg_rma request{source.iov(),
                           pair.a.descriptors(source),
                           source.count(),
                           pair.to_b,
                           ranges,
                           3,
                           pair.a.operation(),
                           0};
        post([&] { return fi_writemsg(pair.a.ep(), &request, FI_DELIVERY_COMPLETE); });
        pair.a.finish(request.context);
        check_pattern(flushed(first.bytes).last(third), 1);
        EXPECT_TRUE(is_blank(View(first.bytes).subspan(third, third)));
        EXPECT_EQ(contents_of(flushed(second.bytes)), contents_of(View(bytes).subspan(third, third)));

        const Scattered sink(3 * third, 8);
        request.msg_iov = sink.iov();
        request.desc = pair.a.descriptors(sink);
        request.iov_count = sink.count();
        post([&] { return fi_readmsg(pair.a.ep(), &request, 0); });
        pair.a.finish(request.context);
        check_pattern(sink.gather(), 1);
    }
}

TEST_P(Rma, RemoteDataArrivesAfterTheBytesAndTakesNoReceive) {
    Pair pair(options);
    Operation untouched = pair.b.receive({}, 0, kAnyTag);
    for (const size_t size : {size_t{0}, kSmall, kLarge}) {
        const Window window(pair.b, kLarge);
        const uint64_t address = window.remote.address;
        const uint64_t key = window.remote.key;
        const auto expect_arrival = [&](uint64_t seed) {
            const Completion entry = pair.b.next();
            check_pattern(View(window.bytes).first(size), seed);
            EXPECT_EQ(entry.op_context, nullptr);
            EXPECT_EQ(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
            EXPECT_EQ(entry.data, ~seed);
        };
        Payload bytes(size, 1);
        post([&] {
            return fi_writedata(pair.a.ep(), bytes.data(), size, pair.a.descriptor(bytes), ~1UL, pair.to_b,
                                address, key, &bytes);
        });
        expect_arrival(1);
        pair.a.finish(&bytes);
        if (size == kLarge) continue;
        const Payload injected(size, 2, Use::inject);
        post([&] {
            return fi_inject_writedata(pair.a.ep(), injected.data(), size, ~2UL, pair.to_b, address, key);
        });
        expect_arrival(2);
    }
    EXPECT_FALSE(pair.b.has_finished(untouched));
}

TEST_P(Rma, AFenceOrdersWhatFollowsAfterWhatWentBefore) {
    Pair pair(options);
    const Window window(pair.b, kLarge, 1);
    const Payload second(kLarge, 2);
    Payload before(kLarge);
    Payload after(kLarge);
    Operation told = pair.b.receive({}, 1);
    pair.a.read(pair.to_b, before, window.remote);
    pair.a.write(pair.to_b, second, window.remote, FI_FENCE);
    pair.a.send(pair.to_b, {}, 1, FI_FENCE);
    pair.a.read(pair.to_b, after, window.remote);
    pair.b.finish(told);
    check_pattern(flushed(window.bytes), 2);
    for (int count = 0; count < 4; ++count) EXPECT_EQ(pair.a.next().err, 0);
    check_pattern(before, 1);
    check_pattern(after, 2);
}

TEST_P(Rma, OrdersThatWereAskedForHold) {
    options.order = FI_ORDER_SAS | FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_WAR | FI_ORDER_SAW;
    Pair pair(options);
    const size_t size = std::min(kLarge, pair.a.info().ep_attr->max_order_war_size);
    const Window window(pair.b, size);
    const Payload first(size, 1);
    const Payload second(8, 2);
    Payload seen(size);
    Operation told = pair.b.receive({}, 1);
    pair.a.write(pair.to_b, first, window.remote);
    pair.a.read(pair.to_b, seen, window.remote);
    pair.a.write(pair.to_b, first, window.remote);
    pair.a.write(pair.to_b, second, window.remote);
    pair.a.send(pair.to_b, {}, 1);
    pair.b.finish(told);
    check_pattern(flushed(window.bytes).first(8), 2);
    for (int count = 0; count < 5; ++count) EXPECT_EQ(pair.a.next().err, 0);
    check_pattern(seen, 1);
}

TEST_P(Rma, ManyInFlightAllLand) {
    Pair pair(options);
    const size_t count = scaled(150, 1500, 20000);
    const Window window(pair.b, count * 8);
    const Payload bytes(count * 8, 1);
    Payload copy(count * 8);
    for (size_t at = 0; at < count * 8; at += 8)
        pair.a.write(pair.to_b, View(bytes).subspan(at, 8), window.remote + at, FI_DELIVERY_COMPLETE);
    for (size_t done = 0; done < count; ++done) ASSERT_EQ(pair.a.next().err, 0);
    for (size_t at = 0; at < count * 8; at += 8)
        pair.a.read(pair.to_b, Buffer(copy).subspan(at, 8), window.remote + at);
    for (size_t done = 0; done < count; ++done) ASSERT_EQ(pair.a.next().err, 0);
    check_pattern(copy, 1);
}

enum class Fault { kUnknownKey, kClosedKey, kPastTheEnd, kBeforeTheStart, kWrapsAround, kNoRight };

// The region is the middle third of the memory. An adapter ends the connection on such a fault, so each gets
// an initiator of its own.
void try_fault(const Options& options, Fault fault, bool writes, size_t size) {
    SCOPED_TRACE(testing::Message() << "fault " << int(fault) << (writes ? ", writing " : ", reading ")
                                    << size);
    Pair pair(options);
    Payload memory(3 * size, 1);
    const bool gives_write = writes != (fault == Fault::kNoRight);
    Region region =
        pair.b.expose(Buffer(memory).subspan(size, size), gives_write ? FI_REMOTE_WRITE : FI_REMOTE_READ);
    Remote remote = region.remote;
    if (fault == Fault::kUnknownKey) remote.key ^= 0x0000'5500'0055'5500;
    if (fault == Fault::kClosedKey) region.mr.reset();
    if (fault == Fault::kPastTheEnd) remote.address += 1;
    if (fault == Fault::kBeforeTheStart) remote.address -= 1;
    if (fault == Fault::kWrapsAround) remote.address = -uint64_t{4};

    Payload local(size);
    Operation operation = writes ? pair.a.write(pair.to_b, local, remote, FI_DELIVERY_COMPLETE)
                                 : pair.a.read(pair.to_b, local, remote);
    const Completion entry = pair.a.outcome(operation);
    EXPECT_NE(entry.err, 0);
    EXPECT_EQ(entry.flags, FI_RMA | (writes ? FI_WRITE : FI_READ));
    // An adapter checks packet by packet, so bytes inside the region may change before it finds the end.
    if (fault == Fault::kPastTheEnd)
        overwrite(Buffer(memory).subspan(size), View(pattern(2 * size, 1)).subspan(size));
    check_pattern(flushed(memory), 1);
    EXPECT_TRUE(fault == Fault::kPastTheEnd || is_blank(local));
}

TEST_P(Rma, AFaultGivesAnErrorEntryAndChangesNothingItMayNot) {
    size_t turn = 0;
    for (const Fault fault : {Fault::kUnknownKey, Fault::kClosedKey, Fault::kPastTheEnd,
                              Fault::kBeforeTheStart, Fault::kWrapsAround, Fault::kNoRight})
        for (const bool writes : {true, false})
            for (const size_t size : {kSmall, kLarge})
                if (++turn % scaled(5, 1, 1) == 0) try_fault(options, fault, writes, size);
}

TEST(RmaFault, LeavesOtherPeersAloneAndTheInitiatorCanGoOn) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair({.mr_mode = mr_mode});
        Node bystander({.mr_mode = mr_mode});
        const fi_addr_t to_target = bystander.insert(pair.b.name());
        const Window window(pair.b, kSmall);
        const Payload message(kLarge, 1);
        Operation sent = bystander.send(to_target, message, 1);
        pair.b.await_arrival(1);

        const Remote outside = window.remote + kSmall;
        post([&] { return fi_inject_write(pair.a.ep(), "x", 1, pair.to_b, outside.address, outside.key); });
        EXPECT_NE(pair.a.next().err, 0);

        Payload buffer(kLarge);
        pair.b.finish(pair.b.receive(buffer, 1));
        bystander.finish(sent);
        check_pattern(buffer, 1);
        pair.a.finish(
            pair.a.write(pair.to_b, View(message).first(kSmall), window.remote, FI_DELIVERY_COMPLETE));
        check_pattern(flushed(window.bytes), 1);
    }
}

TEST(RmaFault, IsNamedAndFailsNoReadAroundIt) {
    Pair pair;
    pair.warm_up();
    for (const size_t size : {kSmall, kLarge}) {
        const Window window(pair.b, size, 1);
        const Remote outside = window.remote + size;
        for (const bool writes : {false, true}) {
            Payload before(size), own(size), after(size);
            const Operation earlier = pair.a.read(pair.to_b, before, window.remote);
            const Operation refused = writes ? pair.a.write(pair.to_b, own, outside, FI_DELIVERY_COMPLETE)
                                             : pair.a.read(pair.to_b, own, outside);
            const Operation later = pair.a.read(pair.to_b, after, window.remote);
            EXPECT_EQ(pair.a.outcome(refused).err, FI_EACCES) << size << (writes ? " written" : " read");
            pair.a.finish(earlier);
            pair.a.finish(later);
            check_pattern(before, 1);
            check_pattern(after, 1);
        }
    }
}

TEST(Regions, AnApplicationKeyIsUsedOnceAtATime) {
    Node node({.mr_mode = kApplicationKeys});
    Bytes memory(kSmall);
    const auto open = [&](Owned<fid_mr>& mr) {
        return fi_mr_reg(node.domain->domain.get(), memory.data(), kSmall, FI_REMOTE_READ, 0, 77, 0, out(mr),
                         nullptr);
    };
    Owned<fid_mr> first;
    Owned<fid_mr> second;
    ASSERT_EQ(open(first), 0);
    EXPECT_EQ(fi_mr_key(first.get()), 77U);
    EXPECT_EQ(open(second), -FI_ENOKEY);
    first.reset();
    EXPECT_EQ(open(second), 0);
}

TEST(Regions, AClosedProviderKeyDoesNotOpenItsSuccessor) {
    Pair pair;
    Payload memory(kSmall);
    const Remote stale = pair.b.expose(memory).remote;
    const Region successor = pair.b.expose(memory);
    EXPECT_NE(successor.remote.key, stale.key);
    const Payload bytes(kSmall, 1);
    EXPECT_NE(pair.a.outcome(pair.a.write(pair.to_b, bytes, stale, FI_DELIVERY_COMPLETE)).err, 0);
    EXPECT_TRUE(is_blank(flushed(memory)));
}

TEST(Regions, ClosingOneEndsAllAccessThoughTransfersAreUnderWay) {
    bool unchecked = false;
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        for (const int polls : {0, 2}) {
            Pair pair({.mr_mode = mr_mode});
            pair.warm_up();
            const size_t size = scaled(kMiB, 4 * kMiB, 64 * kMiB);
            const Payload bytes(size, 1);
            Payload sink(size);
            Window written(pair.b, size);
            Window read(pair.b, size, 2);
            Operation reading = pair.a.read(pair.to_b, sink, read.remote);
            Operation writing = pair.a.write(pair.to_b, bytes, written.remote, FI_DELIVERY_COMPLETE);
            for (int poll = 0; poll < polls; ++poll) progress();
            EXPECT_EQ(try_close(read.region.mr), 0);
            fill(read.bytes, 3);
            EXPECT_EQ(try_close(written.region.mr), 0);
            fill(written.bytes, 3);
            const int read_error = pair.a.outcome(reading).err;
            pair.a.outcome(writing);
            if (mr_mode == kProviderKeys && std::string(pair.b.info().domain_attr->name).starts_with("siw")) {
                unchecked = true;
                continue;
            }
            if (read_error == 0) check_pattern(sink, 2);
            check_pattern(flushed(written.bytes), 3);
        }
    }
    if (unchecked)
        GTEST_SKIP() << "with provider keys: soft iWARP finishes what it began before deregistration";
}

TEST(Regions, ClosingOneWaitsForAReaderThatWasOfferedItsMemory) {
    const Setting direct("FI_IBX_DIRECT_LIMIT", "1"), slow("FI_IBX_PROGRESS_INTERVAL", "100ms");
    Pair pair({.mr_mode = kApplicationKeys});
    pair.warm_up();
    Payload sink(kLarge);
    Window source(pair.b, kLarge, 2);
    progress();
    pair.a.pause();
    Operation reading = pair.a.read(pair.to_b, sink, source.remote);
    progress_for(10ms); // the target offers its memory, and the reader has yet to look
    EXPECT_EQ(try_close(source.region.mr), 0);
    fill(source.bytes, 3);
    pair.a.resume();
    if (pair.a.outcome(reading).err == 0) check_pattern(sink, 2);
}

TEST(Regions, OneThatPeersMayOnlyReadCanStillTakeALocalRead) {
    Pair pair;
    Payload sink(kLarge);
    const Region local = pair.a.expose(sink, FI_READ | FI_REMOTE_READ);
    const Window source(pair.b, kLarge, 2);
    pair.a.finish(pair.a.start([&](Operation context) {
        return fi_read(pair.a.ep(), sink.data(), kLarge, fi_mr_desc(local.mr.get()), pair.to_b,
                       source.remote.address, source.remote.key, context);
    }));
    check_pattern(sink, 2);
}

TEST(Regions, BasicModeAndTheOtherRegistrationCallsWork) {
    Pair pair({.mr_mode = FI_MR_BASIC});
    fid_domain* domain = pair.b.domain->domain.get();
    Bytes memory = pattern(kSmall, 1);
    const iovec piece{memory.data(), kSmall};
    const fi_mr_attr attributes{.mr_iov = &piece, .iov_count = 1, .access = FI_REMOTE_READ};
    Owned<fid_mr> regions[2];
    check(fi_mr_regv(domain, &piece, 1, FI_REMOTE_READ, 0, 0, 0, out(regions[0]), nullptr));
    check(fi_mr_regattr(domain, &attributes, 0, out(regions[1])));
    for (const Owned<fid_mr>& mr : regions) {
        Payload buffer(kSmall);
        pair.a.finish(pair.a.read(pair.to_b, buffer, {uintptr_t(memory.data()), fi_mr_key(mr.get())}));
        check_pattern(buffer, 1);
    }
}

// https://github.com/ofiwg/libfabric/pull/9203
TEST(Field, ZeroBytesCompleteOnceAndCountOnce) {
    for (const int mr_mode : {kProviderKeys, kApplicationKeys}) {
        Pair pair({.mr_mode = mr_mode, .counted = FI_SEND | FI_READ | FI_WRITE});
        const Window window(pair.b, kSmall);
        const iovec empty{nullptr, 0};
        const fi_rma_iov range{window.remote.address, 0, window.remote.key};
        for (const size_t count : {1, 0}) {
            const fi_msg_rma request{&empty, nullptr, count, pair.to_b, &range, 1, pair.a.operation(), 0};
            for (const auto call : {fi_writemsg, fi_readmsg}) {
                post([&] { return call(pair.a.ep(), &request, FI_DELIVERY_COMPLETE); });
                pair.a.finish(request.context);
            }
            const fi_msg_tagged message{&empty, nullptr, count, pair.to_b, 1, 0, request.context, 0};
            post([&] { return fi_tsendmsg(pair.a.ep(), &message, FI_DELIVERY_COMPLETE); });
            finish_both(pair, message.context, pair.b.receive({}, 1));
        }
        for (const uint64_t kind : {FI_SEND, FI_READ, FI_WRITE}) expect_count(pair.a.counter(kind), 2);
        expect_quiet(pair.a);
        EXPECT_TRUE(is_blank(window.bytes));
        pair.warm_up();
    }
}

TEST(RmaOnVerbsBetweenProcesses, NeedsNothingFromAStoppedTarget) {
    Node node;
    Partner target(node, {}, [](Node& node, fi_addr_t parent, Pipe& pipe) {
        const Window window(node, kLarge, 1);
        pipe.send(window.remote);
        echo(node, parent, pipe);
        check_pattern(flushed(window.bytes), 2);
    });
    const auto remote = target.receive<Remote>();
    round_trip(node, target.address, kSmall);
    target.stop();
    Payload bytes(kLarge);
    node.finish(node.read(target.address, bytes, remote));
    check_pattern(bytes, 1);
    fill(bytes, 2);
    node.finish(node.write(target.address, bytes, remote, FI_DELIVERY_COMPLETE));
    EXPECT_EQ(node.statistic("one_sided_ops"), 2U);
    target.resume();
    target.notify();
    target.join();
}

} // namespace
} // namespace ibx::test
