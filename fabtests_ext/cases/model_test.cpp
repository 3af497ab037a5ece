// Random traffic in both directions at once, against a simple model of matching.
//
// With one sender, which receive gets which message does not depend on timing: each receive, in posting
// order, takes the oldest message that fits it and that no earlier receive took.
#include "cases/common.h"

#include <random>

namespace ibx::test {
namespace {

struct Random : std::mt19937_64 {
    using std::mt19937_64::mt19937_64;

    size_t below(size_t limit) { return (*this)() % limit; }
    size_t size() { return below(size_t{2} << below(below(6) == 0 ? 18 : 12)); }
    uint64_t tag() { return below(4) | below(2) << 63; }
};

struct Message {
    bool tagged;
    uint64_t tag;
    size_t size;
    uint64_t seed;
    Scattered contents;
    bool reports = true;
    bool taken = false;
};

struct Receive {
    bool tagged;
    uint64_t tag;
    uint64_t ignore;
    size_t room;
    Scattered buffer;
    const Message* expected = nullptr;

    [[nodiscard]] bool fits(const Message& message) const {
        return tagged == message.tagged && (!tagged || ((tag ^ message.tag) & ~ignore) == 0);
    }
};

// The traffic from one node to the other. Operations use their records as contexts.
class Flow {
public:
    Flow(Node& sender, fi_addr_t to, Node& receiver, fi_addr_t from, Random& random)
        : sender_(sender), receiver_(receiver), to_(to), from_(from), random_(random) {}

    void step() { random_.below(2) == 0 ? send() : receive_something(); }

    void settle() {
        for (Receive& receive : receives_) match(receive);
        for (const Message& message : messages_)
            if (!message.taken) match(receive(message.tagged, 0, kAnyTag, message.size));
        for (Receive& receive : receives_)
            if (receive.expected != nullptr) verify(receive);
        for (Receive& receive : receives_)
            if (receive.expected == nullptr) cancel(receive);
        for (Message& message : messages_)
            if (message.reports) sender_.finish(&message);
    }

private:
    void send() {
        const size_t size = random_.size();
        const uint64_t seed = random_();
        Message& message =
            messages_.emplace_back(Message{random_.below(5) != 0, random_.tag(), size, seed,
                                           Scattered(pattern(size, seed), 1 + random_.below(8))});
        if (message.tagged && size <= sender_.info().tx_attr->inject_size && random_.below(2) == 0) {
            message.reports = false;
            const Payload bytes(size, seed, Use::inject);
            return post(
                [&] { return fi_tinjectdata(sender_.ep(), bytes.data(), size, seed, to_, message.tag); });
        }
        constexpr uint64_t kLevels[] = {0, 0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE};
        const uint64_t flags = FI_REMOTE_CQ_DATA | kLevels[random_.below(std::size(kLevels))];
        const Scattered& contents = message.contents;
        void** descriptors = sender_.descriptors(contents);
        const fi_msg plain{contents.iov(), descriptors, contents.count(), to_, &message, seed};
        const fi_msg_tagged tagged{contents.iov(), descriptors, contents.count(), to_,
                                   message.tag,    0,           &message,         seed};
        post([&] {
            return message.tagged ? fi_tsendmsg(sender_.ep(), &tagged, flags)
                                  : fi_sendmsg(sender_.ep(), &plain, flags);
        });
    }

    void receive_something() {
        const bool tagged = random_.below(5) != 0;
        const uint64_t tag = random_.tag();
        const uint64_t ignore = random_.below(2) == 0 ? 0 : random_.tag();
        receive(tagged, tag, ignore, random_.below(4) == 0 ? random_.size() : 256 * kKiB);
    }

    Receive& receive(bool tagged, uint64_t tag, uint64_t ignore, size_t room) {
        Receive& added =
            receives_.emplace_back(Receive{tagged, tag, ignore, room, Scattered(room, 1 + random_.below(8))});
        const Scattered& buffer = added.buffer;
        const fi_addr_t from = random_.below(2) == 0 ? from_ : FI_ADDR_UNSPEC;
        fid_ep* ep = receiver_.ep();
        void** descriptors = receiver_.descriptors(buffer);
        post([&] {
            return tagged
                       ? fi_trecvv(ep, buffer.iov(), descriptors, buffer.count(), from, tag, ignore, &added)
                       : fi_recvv(ep, buffer.iov(), descriptors, buffer.count(), from, &added);
        });
        return added;
    }

    void match(Receive& receive) {
        for (Message& message : messages_) {
            if (message.taken || !receive.fits(message)) continue;
            message.taken = true;
            receive.expected = &message;
            return;
        }
    }

    void verify(Receive& receive) {
        const Message& message = *receive.expected;
        const size_t placed = std::min(message.size, receive.room);
        const Completion entry = receiver_.outcome(&receive);
        require(entry.data == message.seed, "the receive gets the message that the model says");
        EXPECT_EQ(entry.err, placed < message.size ? FI_ETRUNC : 0);
        EXPECT_EQ(entry.len, placed);
        EXPECT_EQ(entry.olen, message.size - placed);
        EXPECT_TRUE(!message.tagged || entry.tag == message.tag);
        const Bytes bytes = receive.buffer.gather();
        check_pattern(View(bytes).first(placed), message.seed);
        EXPECT_TRUE(is_blank(View(bytes).subspan(placed)));
    }

    void cancel(Receive& receive) {
        check(fi_cancel(&receiver_.ep()->fid, &receive));
        EXPECT_EQ(receiver_.outcome(&receive).err, FI_ECANCELED);
    }

    Node& sender_;
    Node& receiver_;
    fi_addr_t to_;
    fi_addr_t from_;
    Random& random_;
    std::deque<Message> messages_;
    std::deque<Receive> receives_;
};

void agree_with_model(fi_ep_type type, uint64_t first_seed) {
    Pair pair({.type = type});
    for (uint64_t seed = first_seed; seed < first_seed + scaled(2, 8, 500); ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        Random random(seed);
        Flow flows[] = {{pair.a, pair.to_b, pair.b, pair.to_a, random},
                        {pair.b, pair.to_a, pair.a, pair.to_b, random}};
        for (int step = 0; step < 160; ++step) {
            flows[random.below(2)].step();
            if (random.below(3) == 0) (random.below(2) == 0 ? pair.a : pair.b).pending();
        }
        for (Flow& flow : flows) flow.settle();
        ASSERT_EQ(pair.a.pending() + pair.b.pending(), 0U);
    }
}

TEST(Model, HoldsByDefault) { agree_with_model(FI_EP_RDM, 1000); }

TEST(Model, HoldsOnConnectedEndpoints) { agree_with_model(FI_EP_MSG, 2000); }

TEST(Model, HoldsWithTheSmallestWindow) {
    const Setting credits("FI_IBX_CREDITS", "2");
    agree_with_model(FI_EP_RDM, 3000);
}

TEST(Model, HoldsWithTheSmallestWindowStrictBuffersAndWrites) {
    const Setting credits("FI_IBX_CREDITS", "2");
    const Setting buffers("FI_IBX_RECEIVE_BUFFERS", "strict");
    const Setting method("FI_IBX_RENDEZVOUS", "write");
    const Setting limit("FI_IBX_EAGER_LIMIT", "1k");
    agree_with_model(FI_EP_RDM, 4000);
}

TEST(Model, HoldsByFramesAloneWithLittleRoomForUnexpectedPayloads) {
    const Setting method("FI_IBX_RENDEZVOUS", "copy");
    const Setting budget("FI_IBX_UNEXPECTED_BYTES", "128k");
    const Setting limit("FI_IBX_EAGER_LIMIT", "256k");
    agree_with_model(FI_EP_RDM, 5000);
}

} // namespace
} // namespace ibx::test
