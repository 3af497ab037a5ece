// The endpoints of the patterns. The harness's waits search lists and poll every endpoint, which would be
// measured too, so these take their place.
#pragma once

#include <rdma/fi_tagged.h>

#include <utility>

#include "harness/pair.h"
#include "patterns/meter.h"

namespace ibx::growth {

using namespace test;

using Nodes = std::deque<Node>;

constexpr Options kTagged{.caps = FI_MSG | FI_TAGGED, .cq_size = 64};

std::shared_ptr<Domain> open_domain(const Options& options = kTagged);
Node& add_node(Nodes& nodes, std::shared_ptr<Domain> domain, const Options& options = kTagged,
               fi_info* request = nullptr);

// Progresses the node's domain.
inline void poll(const Node& node) { fi_cq_read(node.cq.get(), nullptr, 0); }

// Hands `count` entries of the node's queue to `take`, and keeps the other node's domain going meanwhile.
void collect(const Node& node, const Node& other, size_t count,
             const std::function<void(const Completion&)>& take);
// The same for entries that must all have this error, or 0.
void collect(const Node& node, const Node& other, size_t count, int error = 0);

// Waits until the node has forgotten all peers but `count`.
void await_peers(const Node& node, size_t count);

// Fails unless the link in FI_IBX_LINK has carried frames of this node's.
void require_traffic(const Node& node);

enum class Order { forward, reversed, shuffled };
const char* name_of(Order order);
// 0 to count - 1.
std::vector<size_t> sequence(size_t count, Order order);

// A hub, and spokes that share another domain. Each spoke's address at the hub is its index.
struct Star {
    explicit Star(size_t spoke_count, const Options& options = kTagged);

    // Sends the 8 bytes of `value` to the hub. It returns when they are delivered if `wait` is set.
    void send(size_t spoke, std::optional<uint64_t> tag, uint64_t value, bool wait);

    Node hub;
    Nodes spokes;

private:
    size_t sent_ = 0;
};

// Endpoints that draw on one shared receive context.
struct SharedContext {
    explicit SharedContext(size_t member_count);

    std::shared_ptr<Domain> domain;
    Owned<fid_ep> context;
    Nodes members;
};

} // namespace ibx::growth
