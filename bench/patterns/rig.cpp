#include "patterns/rig.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "harness/environment.h"

namespace ibx::growth {
namespace {

// Few enough for any link's window, so that a large pattern takes the same path as a small one.
constexpr size_t kSendsPerPoll = 8;

} // namespace

std::shared_ptr<Domain> open_domain(const Options& options) {
    return std::make_shared<Domain>(first_info(hints_for(options).get()));
}

Node& add_node(Nodes& nodes, std::shared_ptr<Domain> domain, const Options& options, fi_info* request) {
    Node& node = nodes.emplace_back(std::move(domain), options, request);
    node.pause();
    return node;
}

void collect(const Node& node, const Node& other, size_t count,
             const std::function<void(const Completion&)>& take) {
    for (; count > 0; --count) {
        std::optional<Completion> entry = read_entry(node.cq.get());
        if (!entry) {
            await("an entry arrives", [&] {
                poll(other);
                return (entry = read_entry(node.cq.get())).has_value();
            });
        }
        if (entry) take(*entry);
    }
}

void collect(const Node& node, const Node& other, size_t count, int error) {
    collect(node, other, count, [error](const Completion& entry) {
        if (entry.err != error)
            fail(std::string("expected ") + fi_strerror(error) + ", and got " + fi_strerror(entry.err));
    });
}

void await_peers(const Node& node, size_t count) {
    await("the peers that closed are forgotten", [&] {
        poll(node);
        return node.statistic("peers") == count;
    });
}

void require_traffic(const Node& node) {
    require(node.statistic((variable("FI_IBX_LINK") + "_frames").c_str()) > 0,
            "the chosen link carries frames");
    if (!on_verbs()) return;
    require((node.statistic("datagram_frames") > 0) == on_datagrams(), "datagrams carry them only if chosen");
}

const char* name_of(Order order) {
    constexpr const char* kNames[] = {"in order", "reversed", "shuffled"};
    return kNames[size_t(order)];
}

std::vector<size_t> sequence(size_t count, Order order) {
    std::vector<size_t> indexes(count);
    std::iota(indexes.begin(), indexes.end(), 0);
    if (order == Order::reversed) std::reverse(indexes.begin(), indexes.end());
    if (order == Order::shuffled) std::shuffle(indexes.begin(), indexes.end(), std::mt19937_64(count));
    return indexes;
}

Star::Star(size_t spoke_count, const Options& options) : hub(options) {
    const auto domain = open_domain(options);
    for (size_t i = 0; i < spoke_count; ++i) {
        Node& spoke = add_node(spokes, domain, options);
        require(spoke.insert(hub.name()) == 0 && hub.insert(spoke.name()) == i, "addresses count from 0");
        check(fi_trecv(hub.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
        check(fi_tinject(spoke.ep(), nullptr, 0, 0, 0));
        collect(hub, spoke, 1);
    }
    require_traffic(hub);
}

void Star::send(size_t spoke, std::optional<uint64_t> tag, uint64_t value, bool wait) {
    const Node& sender = spokes[spoke];
    fid_ep* const ep = sender.ep();
    const auto post = [&] {
        if (!wait)
            return tag ? fi_tinject(ep, &value, sizeof value, 0, *tag)
                       : fi_inject(ep, &value, sizeof value, 0);
        const iovec piece{&value, sizeof value};
        const fi_msg_tagged tagged{.msg_iov = &piece, .iov_count = 1, .tag = tag.value_or(0)};
        const fi_msg plain{.msg_iov = &piece, .iov_count = 1};
        constexpr uint64_t kFlags = FI_INJECT | FI_COMPLETION | FI_DELIVERY_COMPLETE;
        return tag ? fi_tsendmsg(ep, &tagged, kFlags) : fi_sendmsg(ep, &plain, kFlags);
    };
    long result = post();
    if (result == -FI_EAGAIN) {
        await("the send is accepted", [&] {
            poll(hub);
            return (result = post()) != -FI_EAGAIN;
        });
    }
    check(result);
    if (wait) collect(sender, hub, 1);
    if (++sent_ % kSendsPerPoll == 0) poll(hub);
}

SharedContext::SharedContext(size_t member_count) {
    constexpr Options kMember{.caps = FI_MSG, .cq_size = 64, .enable = false};
    const Info hints = hints_for(kMember);
    hints->caps = FI_MSG;
    hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    domain = std::make_shared<Domain>(first_info(hints.get()));
    check(fi_srx_context(domain->domain.get(), domain->info->rx_attr, out(context), nullptr));
    for (size_t i = 0; i < member_count; ++i) {
        fid_ep* const member = add_node(members, domain, kMember).ep();
        check(fi_ep_bind(member, &context->fid, 0));
        check(fi_enable(member));
    }
}

} // namespace ibx::growth
