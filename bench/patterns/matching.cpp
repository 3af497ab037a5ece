// Messages and receives that find each other in a long queue, and messages that are claimed from one.
#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

// A tag as MPI libraries lay it out, from the top: protocol bits, communicator, source rank, the user's tag.
constexpr uint64_t kProtocolField = uint64_t{3} << 62;
constexpr uint64_t kRankField = uint64_t{0xffff} << 32;
constexpr uint64_t kUserField = 0xffff'ffff;

constexpr uint64_t mpi_tag(uint64_t communicator, uint64_t rank, uint64_t user) {
    return communicator << 48 | rank << 32 | user;
}

// One message, and the receive that is meant for it.
struct Item {
    std::optional<uint64_t> tag;
    uint64_t ignore = 0;
    bool directed = false;
    // The receives of a group accept all its messages and no others, so they get them in order.
    size_t group = 0;
};

struct Scheme {
    const char* name;
    // Each sends its share of the messages before the next one starts.
    size_t senders;
    Item (*item)(size_t index, size_t sender);
    // As many messages, or receives, of another communicator lie ahead.
    bool behind_pile = false;
    bool has_one_group = false;
};

constexpr Scheme kSchemes[] = {
    {"exact tags", 1, [](size_t i, size_t) { return Item{.tag = i, .group = i}; }},
    {"MPI's masks", 4,
     [](size_t i, size_t sender) {
         const bool any_source = i % 3 == 0;
         return Item{mpi_tag(1, sender, i) | (i % 2) << 62, kProtocolField | (any_source ? kRankField : 0),
                     !any_source, i};
     }},
    {"one tag from 2 sources", 2,
     [](size_t, size_t sender) {
         return Item{7, 0, true, sender};
     }},
    {"any tag from 8 sources", 8,
     [](size_t i, size_t sender) {
         return Item{mpi_tag(1, 0, i), kProtocolField | kUserField, true, sender};
     }},
    {"untagged from 8 sources", 8,
     [](size_t, size_t sender) {
         return Item{{}, 0, true, sender};
     }},
    {"a mask each", 1,
     [](size_t i, size_t) {
         return Item{i | ~kUserField, (i + 1) << 32, false, i};
     }},
    {.name = "exact tags behind a pile",
     .senders = 1,
     .item =
         [](size_t i, size_t) {
             return Item{mpi_tag(1, 0, i), kProtocolField, true, i};
         },
     .behind_pile = true},
    {.name = "any tag and source behind a pile",
     .senders = 2,
     .item =
         [](size_t i, size_t sender) {
             return Item{mpi_tag(1, sender, i), kProtocolField | kRankField | kUserField};
         },
     .behind_pile = true,
     .has_one_group = true},
    {.name = "untagged from any source",
     .senders = 2,
     .item = [](size_t, size_t) { return Item{}; },
     .has_one_group = true},
};

// Message i holds i. The receives are posted in the given order, and each must get the right one.
class Matching {
public:
    Matching(const Scheme& scheme, Order order, size_t count)
        : scheme_(scheme),
          posting_order_(sequence(count, order)),
          buffers_(count, count),
          star_(scheme.senders) {
        for (size_t i = 0; i < count; ++i) items_.push_back(scheme.item(i, sender_of(i)));
    }

    void with_messages_first() {
        const size_t pile = scheme_.behind_pile ? size() : 0;
        measure([&] {
            for (size_t i = 0; i < pile; ++i) star_.send(0, mpi_tag(2, 0, i), 0, false);
            send_all();
        });
        require(unexpected() == pile + size(), "all messages are unexpected");
        measure([&] {
            post_receives();
            collect(star_.hub, star_.spokes[0], size());
        });
        require(unexpected() == pile, "only the pile is left");
        verify();
    }

    void with_receives_first() {
        measure([&] {
            for (size_t i = 0; scheme_.behind_pile && i < size(); ++i)
                check(fi_trecv(star_.hub.ep(), nullptr, 0, nullptr, 0, mpi_tag(2, 0, i), kProtocolField,
                               nullptr));
            post_receives();
            send_all();
            collect(star_.hub, star_.spokes[0], size());
        });
        require(unexpected() == 0, "no message is left");
        verify();
    }

private:
    [[nodiscard]] size_t size() const { return buffers_.size(); }
    [[nodiscard]] size_t sender_of(size_t index) const { return index * scheme_.senders / size(); }
    [[nodiscard]] size_t unexpected() const { return star_.hub.statistic("unexpected_messages"); }

    void send_all() {
        for (size_t i = 0; i < size(); ++i)
            star_.send(sender_of(i), items_[i].tag, i, sender_of(i + 1) != sender_of(i));
    }

    void post_receives() {
        fid_ep* const ep = star_.hub.ep();
        for (const size_t i : posting_order_) {
            const auto& [tag, ignore, directed, group] = items_[i];
            const fi_addr_t source = directed ? sender_of(i) : FI_ADDR_UNSPEC;
            check(tag ? fi_trecv(ep, &buffers_[i], sizeof buffers_[i], nullptr, source, *tag & ~ignore,
                                 ignore, nullptr)
                      : fi_recv(ep, &buffers_[i], sizeof buffers_[i], nullptr, source, nullptr));
        }
    }

    // A group's messages are consecutive.
    void verify() const {
        std::vector<size_t> next(size() + scheme_.senders);
        for (size_t i = size(); i-- > 0;) next[items_[i].group] = i;
        for (const size_t i : posting_order_)
            require(buffers_[i] == next[items_[i].group]++, "each receive gets the right message");
    }

    const Scheme& scheme_;
    std::vector<size_t> posting_order_;
    std::vector<uint64_t> buffers_;
    std::vector<Item> items_;
    Star star_;
};

void claim_and_receive(size_t count, Order order) {
    const std::vector<size_t> receiving_order = sequence(count, order);
    std::vector<fi_context2> claims(count);
    std::vector<uint64_t> buffers(count, count);
    Star star(1);
    for (size_t i = 0; i < count; ++i) star.send(0, i, i, i + 1 == count);
    const auto receive = [&](size_t i, uint64_t flags) {
        const iovec piece{&buffers[i], sizeof buffers[i]};
        const fi_msg_tagged request{&piece, nullptr, 1, FI_ADDR_UNSPEC, i, 0, &claims[i], 0};
        check(fi_trecvmsg(star.hub.ep(), &request, flags | FI_COMPLETION));
        collect(star.hub, star.spokes[0], 1);
    };
    measure([&] {
        for (size_t i = 0; i < count; ++i) receive(i, FI_PEEK | FI_CLAIM);
        for (const size_t i : receiving_order) receive(i, FI_CLAIM);
    });
    for (size_t i = 0; i < count; ++i) require(buffers[i] == i, "each claim gets its own message");
}

} // namespace

void add_matching(Patterns& patterns) {
    constexpr Order kOrders[] = {Order::forward, Order::reversed, Order::shuffled};
    for (const bool receives_first : {true, false}) {
        for (const Scheme& scheme : kSchemes) {
            for (const Order order : std::span(kOrders, scheme.has_one_group ? 1 : std::size(kOrders))) {
                const std::string name = std::string(receives_first ? "posted: " : "unexpected: ") +
                                         scheme.name + ", " + name_of(order);
                patterns.push_back({name, Pattern::messages, [&scheme, order, receives_first](size_t count) {
                                        Matching matching(scheme, order, count);
                                        if (receives_first) return matching.with_receives_first();
                                        matching.with_messages_first();
                                    }});
            }
        }
    }
    for (const Order order : {Order::forward, Order::reversed}) {
        patterns.push_back({std::string("claim: peek, then receive, ") + name_of(order), Pattern::messages,
                            [order](size_t count) { claim_and_receive(count, order); }});
    }
}

} // namespace ibx::growth
