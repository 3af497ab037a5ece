// Completion queues, event queues and address vectors as objects of their own.
#include "cases/common.h"

#include <poll.h>

#include <future>

namespace ibx::test {
namespace {

TEST(CompletionQueue, EachFormatFillsItsOwnFieldsAndNoMore) {
    const std::pair<fi_cq_format, size_t> formats[] = {{FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
                                                       {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
                                                       {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
                                                       {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}};
    for (const auto& [format, entry_size] : formats) {
        const size_t size = entry_size; // Clang 14 cannot capture a structured binding
        SCOPED_TRACE(format);
        Pair pair({}, {.cq_format = format});
        uint64_t buffers[3];
        for (uint64_t& buffer : buffers) {
            check(fi_trecv(pair.b.ep(), &buffer, sizeof buffer, nullptr, pair.to_a, 7, 0, &buffer));
            post([&] { return fi_tinjectdata(pair.a.ep(), "abc", 3, 99, pair.to_b, 7); });
        }
        Bytes entries = blank(4 * size);
        for (size_t count = 0; count < 3;)
            count +=
                check(retry([&] { return fi_cq_read(pair.b.cq.get(), &entries[count * size], 4 - count); }));
        for (size_t index = 0; index < 3; ++index) {
            // Each format is a prefix of the next, so the fields that it lacks keep these values.
            fi_cq_tagged_entry entry{nullptr, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 3, nullptr, 99, 7};
            std::memcpy(&entry, &entries[index * size], size);
            EXPECT_EQ(entry.op_context, &buffers[index]);
            EXPECT_EQ(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
            EXPECT_EQ(entry.len, 3U);
            EXPECT_EQ(entry.data, 99U);
            EXPECT_EQ(entry.tag, 7U);
        }
        EXPECT_TRUE(is_blank(View(entries).last(size)));
    }
}

TEST(CompletionQueue, AnErrorWaitsItsTurnAndExplainsItself) {
    Node node;
    fid_cq* cq = node.cq.get();
    fi_cq_tagged_entry entry;
    char explanation[16];
    fi_cq_err_entry error{.err_data = explanation, .err_data_size = sizeof explanation};
    EXPECT_EQ(fi_cq_read(cq, &entry, 1), -FI_EAGAIN);
    EXPECT_EQ(fi_cq_readerr(cq, &error, 0), -FI_EAGAIN);

    const fi_msg_tagged probe{.addr = FI_ADDR_UNSPEC, .context = node.operation()};
    check(fi_trecvmsg(node.ep(), &probe, FI_PEEK | FI_COMPLETION));
    EXPECT_EQ(fi_cq_read(cq, &entry, 1), -FI_EAVAIL);
    EXPECT_EQ(fi_cq_read(cq, &entry, 1), -FI_EAVAIL);
    ASSERT_EQ(fi_cq_readerr(cq, &error, 0), 1);
    EXPECT_EQ(error.err, FI_ENOMSG);
    EXPECT_EQ(error.err_data, explanation);
    EXPECT_LE(error.err_data_size, sizeof explanation);
    char text[100] = "";
    EXPECT_STRNE(fi_cq_strerror(cq, error.prov_errno, error.err_data, text, sizeof text), "");
    EXPECT_STRNE(text, "");
    EXPECT_EQ(fi_cq_read(cq, &entry, 1), -FI_EAGAIN);
}

TEST(CompletionQueue, ACancellationCanBeReadIntoAnUninitialisedEntry) {
    Node node;
    fi_cq_err_entry error;
    std::fill_n(reinterpret_cast<char*>(&error), sizeof error, 0x5a);
    check(fi_cancel(&node.ep()->fid, node.receive({}, 1)));
    ASSERT_EQ(fi_cq_readerr(node.cq.get(), &error, 0), 1);
    EXPECT_EQ(error.err, FI_ECANCELED);
    EXPECT_STRNE(fi_cq_strerror(node.cq.get(), error.prov_errno, error.err_data, nullptr, 0), "");
}

// The node receives `burst` messages that are here already, reads as many entries, and so on, with `ahead`
// entries to spare. Says whether a message that only progress can deliver is reported before those run out.
// It sends to itself, so that no network's delay counts.
bool progresses_while_busy(const Options& options, bool with_source, size_t ahead, size_t burst) {
    constexpr size_t kHere = 100;
    Node node(options);
    const fi_addr_t self = node.insert(node.name());
    for (size_t sent = 0; sent < kHere; ++sent) node.inject(self, {}, 1);
    wait_until("the messages", [&] { return node.statistic("unexpected_messages") == kHere; });

    const Operation awaited = node.operation();
    check(fi_trecv(node.ep(), nullptr, 0, nullptr, self, 2, 0, awaited));
    check(fi_tinject(node.ep(), nullptr, 0, self, 2));
    for (size_t received = 0, read = 0; received + burst <= kHere;) {
        for (; received < std::min(read + ahead + burst, kHere); ++received)
            check(fi_trecv(node.ep(), nullptr, 0, nullptr, self, 1, 0, nullptr));
        for (const size_t end = read + burst; read < end; ++read) {
            fi_cq_tagged_entry entry{};
            fi_addr_t source = FI_ADDR_NOTAVAIL;
            check(with_source ? fi_cq_readfrom(node.cq.get(), &entry, 1, &source)
                              : fi_cq_read(node.cq.get(), &entry, 1));
            if (entry.op_context == awaited) return true;
        }
    }
    return false;
}

TEST(CompletionQueue, ReadingOneThatIsNeverEmptyMakesProgress) {
    const Setting no_background("FI_IBX_PROGRESS_INTERVAL", "1h");
    const std::pair<const char*, Options> kinds[] = {
        {"plain", {}},
        {"thread safe", {.threading = FI_THREAD_SAFE}},
        {"short entries", {.cq_format = FI_CQ_FORMAT_CONTEXT}},
        {"source errors", {.more_caps = FI_SOURCE | FI_SOURCE_ERR}}};
    for (const auto& [kind, options] : kinds) {
        for (const bool with_source : {false, true}) {
            for (const auto& [ahead, burst] : {std::pair(0, 1), {0, 3}, {1, 1}, {20, 2}}) {
                EXPECT_TRUE(progresses_while_busy(options, with_source, ahead, burst))
                    << kind << ", with source " << with_source << ", ahead " << ahead << ", burst " << burst;
            }
        }
    }
}

TEST(CompletionQueue, AReaderThatIsBehindCatchesUpBeforeItTakesInMore) {
    const Setting no_background("FI_IBX_PROGRESS_INTERVAL", "1h");
    constexpr size_t kBehind = 100;
    using Read = ssize_t (*)(fid_cq*, void*);
    const std::pair<const char*, Read> reads[] = {
        {"read", [](fid_cq* cq, void* entry) { return fi_cq_read(cq, entry, 1); }},
        {"readfrom", [](fid_cq* cq, void* entry) { return fi_cq_readfrom(cq, entry, 1, nullptr); }},
        {"sread", [](fid_cq* cq, void* entry) { return fi_cq_sread(cq, entry, 1, nullptr, 0); }}};
    for (const auto& [name, read] : reads) {
        Node node({.wait = FI_WAIT_UNSPEC});
        const fi_addr_t self = node.insert(node.name());
        for (size_t sent = 0; sent < kBehind; ++sent) node.inject(self, {}, 1);
        wait_until("the messages", [&] { return node.statistic("unexpected_messages") == kBehind; });
        progress_for(10ms); // the service thread makes progress too, as it starts on a new domain
        for (size_t i = 0; i < kBehind; ++i)
            check(fi_trecv(node.ep(), nullptr, 0, nullptr, self, 1, 0, nullptr));

        const uint64_t sent = 1;
        uint64_t received = 0;
        fi_cq_tagged_entry entry{};
        for (size_t i = 0; i < kBehind - 2; ++i) {
            ASSERT_EQ(read(node.cq.get(), &entry), 1) << name;
            if (i != kBehind / 4) continue; // by now it has seen the queue shrink
            check(fi_trecv(node.ep(), &received, sizeof received, nullptr, self, 2, 0, nullptr));
            check(fi_tinject(node.ep(), &sent, sizeof sent, self, 2));
        }
        EXPECT_EQ(received, 0U) << name;
        wait_until("the last message",
                   [&, read = read] { return read(node.cq.get(), &entry) < 0 && received == sent; });
    }
}

TEST(CompletionQueue, SendsAndReceivesMayHaveOneEach) {
    Node peer;
    Owned<fid_cq> receives;
    Owned<fid_ep> ep;
    fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED};
    check(fi_cq_open(peer.domain->domain.get(), &attributes, out(receives), nullptr));
    check(fi_endpoint(peer.domain->domain.get(), peer.domain->info.get(), out(ep), nullptr));
    check(fi_ep_bind(ep.get(), &peer.av->fid, 0));
    check(fi_ep_bind(ep.get(), &peer.cq->fid, FI_TRANSMIT));
    check(fi_ep_bind(ep.get(), &receives->fid, FI_RECV));
    check(fi_enable(ep.get()));

    const fi_addr_t self = peer.insert(Address::of(&ep->fid));
    check(fi_trecv(ep.get(), nullptr, 0, nullptr, self, 1, 0, &receives));
    peer.finish(
        peer.start([&](Operation context) { return fi_tsend(ep.get(), "", 0, nullptr, self, 1, context); }));
    fi_cq_tagged_entry entry;
    check(retry([&] { return fi_cq_read(receives.get(), &entry, 1); }));
    EXPECT_EQ(entry.op_context, &receives);
    expect_quiet(peer);
}

// https://github.com/ofiwg/libfabric/pull/6421
TEST(Field, ATinyQueueLosesNoSuccessAndNoError) {
    Pair pair({}, {.cq_size = 8});
    constexpr size_t kCount = 400;
    const auto too_long = [](size_t index) { return index % 7 < 2; };
    std::vector<uint32_t> buffers(kCount);
    for (size_t index = 0; index < kCount; ++index) {
        post([&] {
            return fi_trecv(pair.b.ep(), &buffers[index], 4, nullptr, pair.to_a, 1, 0, &buffers[index]);
        });
        pair.a.inject(pair.to_b, pattern(too_long(index) ? 8 : 4, index), 1);
    }
    pair.a.finish(pair.a.send(pair.to_b, {}, 2, FI_DELIVERY_COMPLETE));

    for (size_t next = 0; next < kCount;) {
        fi_cq_tagged_entry entries[16]{};
        const long count = retry([&] { return fi_cq_read(pair.b.cq.get(), entries, 16); });
        if (count == -FI_EAVAIL) {
            fi_cq_err_entry error{};
            ASSERT_EQ(fi_cq_readerr(pair.b.cq.get(), &error, 0), 1);
            ASSERT_EQ(error.op_context, &buffers[next]);
            EXPECT_EQ(error.err, FI_ETRUNC);
            EXPECT_TRUE(too_long(next++));
            continue;
        }
        for (const fi_cq_tagged_entry& entry : std::span(entries, check(count))) {
            ASSERT_EQ(entry.op_context, &buffers[next]);
            EXPECT_FALSE(too_long(next++));
        }
    }
    expect_quiet(pair.b);
}

TEST(EventQueue, HoldsWhatTheApplicationWritesAndLetsItPeek) {
    const Domain domain(first_info(nullptr));
    fi_eq_attr attributes{.flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC};
    Owned<fid_eq> eq;
    check(fi_eq_open(domain.fabric.get(), &attributes, out(eq), nullptr));
    uint32_t type = 0;
    fi_eq_entry entry{.data = 5};
    EXPECT_EQ(fi_eq_sread(eq.get(), &type, &entry, sizeof entry, 1, 0), -FI_EAGAIN);
    EXPECT_EQ(fi_eq_write(eq.get(), FI_NOTIFY, &entry, sizeof entry, 0), ssize_t{sizeof entry});
    for (const uint64_t flags : {uint64_t{FI_PEEK}, uint64_t{0}}) {
        entry.data = 0;
        EXPECT_EQ(fi_eq_read(eq.get(), &type, &entry, sizeof entry, flags), ssize_t{sizeof entry});
        EXPECT_EQ(type, FI_NOTIFY);
        EXPECT_EQ(entry.data, 5U);
    }
    check(fi_eq_write(eq.get(), FI_JOIN_COMPLETE, &entry, sizeof entry, 0));
    EXPECT_EQ(fi_eq_read(eq.get(), &type, nullptr, 0, 0), 0);
    EXPECT_EQ(type, FI_JOIN_COMPLETE);
    EXPECT_EQ(fi_eq_read(eq.get(), &type, &entry, sizeof entry, 0), -FI_EAGAIN);
}

// Addresses like the node's own, with ports 1, 2, 3 and so on, packed as fi_av_insert() wants them.
Bytes packed_addresses(const Node& node, size_t count) {
    Bytes packed;
    for (size_t port = 1; port <= count; ++port) {
        Address address = node.name().without_token().with_port(port);
        const Buffer bytes = bytes_of(address.storage).first(address.size());
        packed.insert(packed.end(), bytes.begin(), bytes.end());
    }
    return packed;
}

Address look_up(const Node& node, fi_addr_t index) {
    Address address;
    size_t size = sizeof address.storage;
    check(fi_av_lookup(node.av.get(), index, &address.storage, &size));
    EXPECT_EQ(size, address.size());
    return address;
}

TEST(AddressVector, BothTypesCarryTraffic) {
    for (const fi_av_type type : {FI_AV_MAP, FI_AV_TABLE}) {
        Pair pair({.av_type = type});
        pair.warm_up();
        EXPECT_EQ(look_up(pair.a, pair.to_b).text(), pair.b.name().text());
    }
}

TEST(AddressVector, ATableNumbersAddressesInOrder) {
    const Node node;
    const Bytes packed = packed_addresses(node, 300);
    ASSERT_EQ(fi_av_insert(node.av.get(), packed.data(), 300, nullptr, 0, nullptr), 300);
    for (fi_addr_t index = 0; index < 300; ++index) EXPECT_EQ(look_up(node, index).port(), index + 1);
    EXPECT_EQ(node.statistic("connections"), 0U);
}

TEST(AddressVector, ABadAddressFailsAlone) {
    const Node node;
    Bytes packed = packed_addresses(node, 3);
    packed[packed.size() / 3] = 0xEE;
    fi_addr_t inserted[3];
    int errors[3] = {-1, -1, -1};
    EXPECT_EQ(fi_av_insert(node.av.get(), packed.data(), 3, inserted, FI_SYNC_ERR, errors), 2);
    EXPECT_EQ(inserted[1], FI_ADDR_NOTAVAIL);
    EXPECT_NE(errors[1], 0);
    EXPECT_EQ(errors[0] | errors[2], 0);
    EXPECT_EQ(look_up(node, inserted[2]).port(), 3);
}

TEST(AddressVector, TakesNodeAndService) {
    Node a;
    Node b({.source = vacated_address()}); // text has no room for a token, so the port must be a chosen one
    const Address name = b.name();
    fi_addr_t to_b = FI_ADDR_NOTAVAIL;
    ASSERT_EQ(fi_av_insertsvc(a.av.get(), name.host().c_str(), std::to_string(name.port()).c_str(), &to_b, 0,
                              nullptr),
              1);
    exchange(a, to_b, b, kSmall);
}

TEST(AddressVector, ShortBuffersLearnTheSizeNeeded) {
    Node node;
    const Address name = node.name();
    Bytes bytes = blank(100);
    size_t size = 4;
    EXPECT_EQ(fi_av_lookup(node.av.get(), node.insert(name), bytes.data(), &size), 0);
    EXPECT_EQ(size, name.size());
    EXPECT_TRUE(is_blank(View(bytes).subspan(4)));

    size = 0;
    EXPECT_EQ(fi_getname(&node.ep()->fid, nullptr, &size), -FI_ETOOSMALL);
    EXPECT_EQ(size, name.size());

    char text[100] = "";
    size = 4;
    fi_av_straddr(node.av.get(), &name.storage, text, &size);
    EXPECT_LT(std::strlen(text), 4U);
    ASSERT_LE(size, sizeof text);
    EXPECT_NE(std::strstr(fi_av_straddr(node.av.get(), &name.storage, text, &size), name.host().c_str()),
              nullptr);
}

TEST(AddressVector, ARemovedAddressIsRefusedUntilItIsInsertedAgain) {
    Pair pair;
    pair.warm_up();
    ASSERT_EQ(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0), 0);
    EXPECT_EQ(fi_tinject(pair.a.ep(), "", 0, pair.to_b, 1), -FI_EINVAL);
    EXPECT_LT(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0), 0);
    pair.to_b = pair.a.insert(pair.b.name());
    pair.warm_up();
}

TEST(AddressVector, AReusedIndexLeadsToTheNewPeer) {
    Pair pair;
    pair.warm_up();
    Node successor;
    check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
    const fi_addr_t to_successor = pair.a.insert(successor.name());
    EXPECT_EQ(to_successor, pair.to_b);
    exchange(pair.a, to_successor, successor, kSmall);
}

TEST(AddressVector, RemovingAPeerDeliversWhatWasSentToIt) {
    Pair pair;
    pair.a.inject(pair.to_b, {}, 1);
    check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
    pair.b.finish(pair.b.receive({}, 1));
}

TEST(ErrorEntries, MayBeReadIntoTheSameStructAgain) {
    Pair pair({.mr_mode = kApplicationKeys});
    Bytes memory(8);
    const Region region = pair.b.expose(memory, FI_REMOTE_READ);
    pair.a.pause();
    fi_cq_err_entry entry{};
    for (const auto& [key_offset, words] :
         {std::pair{0, "does not allow"}, {1, "no open region with that key"}}) {
        pair.a.write(pair.to_b, memory, {region.remote.address, region.remote.key + key_offset});
        wait_until("the write fails", [&] { return fi_cq_read(pair.a.cq.get(), nullptr, 0) == -FI_EAVAIL; });
        check(fi_cq_readerr(pair.a.cq.get(), &entry, 0));
        const std::string text =
            fi_cq_strerror(pair.a.cq.get(), entry.prov_errno, entry.err_data, nullptr, 0);
        EXPECT_NE(text.find(words), std::string::npos) << text;
    }
}

TEST(AddressVector, AnAddressInsertedTwiceOutlivesOneRemoval) {
    Pair pair;
    const fi_addr_t again = pair.a.insert(pair.b.name());
    pair.warm_up();
    check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
    Operation directed = pair.a.receive({}, 1, 0, again);
    pair.b.inject(pair.to_a, {}, 1);
    EXPECT_EQ(pair.a.finish(directed).source, again);
    exchange(pair.a, again, pair.b, kLarge);
}

TEST(AddressVector, RemovalsOnBothSidesAmidTrafficLoseNothing) {
    Pair pair;
    Node* const nodes[] = {&pair.a, &pair.b};
    const Address names[] = {pair.a.name(), pair.b.name()};
    const Bytes message = pattern(kLarge, 1);
    Bytes buffer(kLarge);
    for (size_t round = 0; round < scaled(8, 64, 5000); ++round) {
        Node& sender = *nodes[round / 8 % 2];
        Node& receiver = *nodes[1 - round / 8 % 2];
        Operation sent = sender.send(0, View(message).first(round % 3 == 0 ? kLarge : kSmall), round);
        fi_addr_t only = 0;
        for (size_t side = 0; side < 2; ++side)
            if ((round >> side & 1) != 0) check(fi_av_remove(nodes[side]->av.get(), &only, 1, 0));
        for (size_t poll = 0; poll < round % 7; ++poll) progress();
        const Completion entry = receiver.finish(receiver.receive(buffer, 0, kAnyTag));
        ASSERT_EQ(entry.tag, round);
        check_pattern(View(buffer).first(entry.len), 1);
        sender.finish(sent);
        for (size_t poll = 0; poll < round % 5; ++poll) progress();
        for (size_t side = 0; side < 2; ++side)
            if ((round >> side & 1) != 0)
                require(nodes[side]->insert(names[1 - side]) == 0, "the index is reused");
    }
}

TEST(AddressVector, RemovingAPeerFreesIt) {
    Pair pair;
    pair.warm_up();
    check(fi_av_remove(pair.a.av.get(), &pair.to_b, 1, 0));
    wait_until("the peer is freed", [&] { return pair.a.statistic("peers") == 0; });
    expect_quiet(pair.b);
}

TEST(AddressVector, ItsEventsOutliveIt) {
    const Domain domain(first_info(hints_for({}).get()));
    Owned<fid_eq> eq;
    fi_eq_attr eq_attributes{};
    check(fi_eq_open(domain.fabric.get(), &eq_attributes, out(eq), nullptr));
    Owned<fid_av> av;
    fi_av_attr attributes{.flags = FI_EVENT};
    check(fi_av_open(domain.domain.get(), &attributes, out(av), &attributes));
    check(fi_av_bind(av.get(), &eq->fid, 0));
    const Address nonsense;
    check(fi_av_insert(av.get(), &nonsense.storage, 1, nullptr, 0, nullptr));
    av.reset();

    fi_eq_err_entry error{.context = &error};
    ASSERT_GT(fi_eq_readerr(eq.get(), &error, 0), 0);
    EXPECT_EQ(error.context, nullptr);
    uint32_t type = 0;
    fi_eq_entry entry{};
    ASSERT_GT(fi_eq_read(eq.get(), &type, &entry, sizeof entry, 0), 0);
    EXPECT_EQ(type, FI_AV_COMPLETE);
}

TEST(AddressVector, NoPartOfATextAddressIsDropped) {
    const Node node;
    const auto inserts = [&](const char* text, const char* service = nullptr) {
        return fi_av_insertsvc(node.av.get(), text, service, nullptr, 0, nullptr) == 1;
    };
    EXPECT_TRUE(inserts("fi_sockaddr_in://127.0.0.1:7"));
    EXPECT_TRUE(inserts("fi_sockaddr://127.0.0.1:8"));
    EXPECT_FALSE(inserts("fi_sockaddr_in://127.0.0.1:9", "10"));
    EXPECT_FALSE(inserts("fi_sockaddr_in6://127.0.0.1:9"));
    EXPECT_FALSE(inserts("fi_sockaddr_ib://127.0.0.1:9"));
    EXPECT_FALSE(inserts("fi_sockaddr_in://127.0.0.1:9?qos=3"));
}

TEST(CompletionQueue, GivesItsDescriptorAsAListOnRequest) {
    Pair pair({.wait = FI_WAIT_POLLFD});
    fid* queue = &pair.b.cq->fid;
    fi_wait_obj kind = FI_WAIT_NONE;
    check(fi_control(queue, FI_GETWAITOBJ, &kind));
    EXPECT_EQ(kind, FI_WAIT_POLLFD);
    pollfd descriptor{};
    fi_wait_pollfd list{.fd = &descriptor};
    EXPECT_EQ(fi_control(queue, FI_GETWAIT, &list), -FI_ETOOSMALL);
    ASSERT_EQ(list.nfds, 1U);
    check(fi_control(queue, FI_GETWAIT, &list));

    pair.warm_up();
    Operation received = pair.b.receive({}, 1);
    post([&] { return fi_trywait(pair.b.domain->fabric.get(), &queue, 1); });
    pair.b.pause();
    pair.a.inject(pair.to_b, {}, 1);
    EXPECT_EQ(poll(&descriptor, 1, kPatienceMs), 1);
    pair.b.finish(received);
}

TEST(PollSet, NamesEveryMemberThatHasNews) {
    Node node({.wait = FI_WAIT_FD, .counted = FI_RECV});
    Owned<fid_poll> set;
    fi_poll_attr attributes{};
    check(fi_poll_open(node.domain->domain.get(), &attributes, out(set)));
    fid* queue = &node.cq->fid;
    fid* counter = &node.counter(FI_RECV)->fid;
    for (fid* member : {queue, counter}) {
        member->context = member;
        check(fi_poll_add(set.get(), member, 0));
    }
    EXPECT_EQ(fi_poll_add(set.get(), queue, 0), -FI_EALREADY);
    EXPECT_EQ(fi_poll_del(set.get(), queue, FI_MORE), -FI_EBADFLAGS);

    // Neither fi_trywait nor a queue that stays unread may hide the counter.
    check(fi_cancel(&node.ep()->fid, node.receive({}, 1)));
    EXPECT_EQ(fi_trywait(node.domain->fabric.get(), &counter, 1), -FI_EAGAIN);
    void* named[3] = {};
    for (void*& context : named) EXPECT_EQ(fi_poll(set.get(), &context, 1), 1);
    EXPECT_EQ(named[0], queue);
    EXPECT_EQ(named[1], counter);
    EXPECT_EQ(named[2], queue);
    check(fi_poll_del(set.get(), queue, 0));
    EXPECT_EQ(fi_poll(set.get(), named, 3), 0);
}

TEST(AddressVector, CompletionsGiveTheUserIdThatCameWithAnAddress) {
    Node receiver({.more_caps = FI_AV_USER_ID});
    Node sender;
    const fi_addr_t to = sender.insert(receiver.name());
    const auto source_of_a_message = [&] {
        sender.inject(to, {}, 1);
        return receiver.finish(receiver.receive({}, 1)).source;
    };
    const Address name = sender.name();
    fi_addr_t address = 77;
    EXPECT_EQ(fi_av_insert(receiver.av.get(), &name.storage, 1, nullptr, FI_AV_USER_ID, nullptr), -FI_EINVAL);
    ASSERT_EQ(fi_av_insert(receiver.av.get(), &name.storage, 1, &address, FI_AV_USER_ID, nullptr), 1);
    EXPECT_EQ(address, 0U);
    EXPECT_EQ(source_of_a_message(), 77U);
    exchange(receiver, address, sender, kSmall);
    check(fi_av_remove(receiver.av.get(), &address, 1, 0));
    receiver.insert(name);
    EXPECT_EQ(source_of_a_message(), 0U);
}

struct WaitSetRig {
    explicit WaitSetRig(const Domain& domain) {
        fi_wait_attr of_set{.wait_obj = FI_WAIT_FD};
        check(fi_wait_open(domain.fabric.get(), &of_set, out(set)));
        fi_cq_attr of_cq{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_SET, .wait_set = set.get()};
        check(fi_cq_open(domain.domain.get(), &of_cq, out(cq), nullptr));
        fi_cntr_attr of_counter{.wait_obj = FI_WAIT_SET, .wait_set = set.get()};
        check(fi_cntr_open(domain.domain.get(), &of_counter, out(counter), nullptr));
        fi_eq_attr of_eq{.flags = FI_WRITE, .wait_obj = FI_WAIT_SET, .wait_set = set.get()};
        check(fi_eq_open(domain.fabric.get(), &of_eq, out(eq), nullptr));
    }

    Owned<fid_wait> set;
    Owned<fid_cq> cq;
    Owned<fid_cntr> counter;
    Owned<fid_eq> eq;
};

TEST(WaitSet, ItsDescriptorTellsOfEachMember) {
    const Domain domain(first_info(hints_for({}).get()));
    WaitSetRig rig(domain);
    fid* handle = &rig.set->fid;
    pollfd watched{.events = POLLIN};
    check(fi_control(handle, FI_GETWAIT, &watched.fd));
    const auto expect_news_from = [&](const auto& call) {
        post([&] { return fi_trywait(domain.fabric.get(), &handle, 1); });
        EXPECT_EQ(fi_wait(rig.set.get(), 1), -FI_ETIMEDOUT);
        EXPECT_EQ(poll(&watched, 1, 0), 0);
        check(call());
        EXPECT_EQ(poll(&watched, 1, 0), 1);
        EXPECT_EQ(fi_wait(rig.set.get(), 0), 0);
    };
    expect_news_from([&] { return fi_cq_signal(rig.cq.get()); });
    expect_news_from([&] { return fi_cntr_add(rig.counter.get(), 1); });
    expect_news_from([&] { return fi_eq_write(rig.eq.get(), FI_NOTIFY, "x", 1, 0); });
    EXPECT_EQ(fi_trywait(domain.fabric.get(), &handle, 1), -FI_EAGAIN);
    rig.eq.reset();
    EXPECT_EQ(fi_wait(rig.set.get(), 0), -FI_ETIMEDOUT);

    EXPECT_EQ(try_close(rig.set), -FI_EBUSY);
    rig.cq.reset();
    rig.counter.reset();
    fi_cq_attr of_closed_set{.wait_obj = FI_WAIT_SET, .wait_set = rig.set.get()};
    EXPECT_EQ(try_close(rig.set), 0);
    EXPECT_EQ(fi_cq_open(domain.domain.get(), &of_closed_set, out(rig.cq), nullptr), -FI_EINVAL);
}

TEST(WaitSet, AMessageEndsAWait) {
    Node sender;
    const Domain domain(first_info(hints_for({.threading = FI_THREAD_SAFE}).get()));
    const WaitSetRig rig(domain);
    Owned<fid_av> av;
    fi_av_attr attributes{};
    check(fi_av_open(domain.domain.get(), &attributes, out(av), nullptr));
    Owned<fid_ep> ep;
    check(fi_endpoint(domain.domain.get(), domain.info.get(), out(ep), nullptr));
    check(fi_ep_bind(ep.get(), &av->fid, 0));
    check(fi_ep_bind(ep.get(), &rig.cq->fid, FI_TRANSMIT | FI_RECV));
    check(fi_enable(ep.get()));
    const fi_addr_t to = sender.insert(Address::of(&ep->fid));
    for (uint64_t tag = 0; tag < 3; ++tag) {
        check(fi_trecv(ep.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, tag, 0, nullptr));
        auto arrival = std::async(std::launch::async, [&] {
            std::optional<Completion> entry;
            while (!entry && fi_wait(rig.set.get(), kPatienceMs) == 0) entry = read_entry(rig.cq.get());
            return entry;
        });
        progress_for(5ms);
        sender.finish(sender.send(to, {}, tag));
        wait_until("the wait to end", [&] { return arrival.wait_for(0s) == std::future_status::ready; });
        EXPECT_EQ(arrival.get().value().tag, tag);
    }
}

} // namespace
} // namespace ibx::test
