// What several files of cases share.
#pragma once

#include "harness/harness.h"
#include "harness/mapping.h"

#include <cstring>

namespace ibx::test {

constexpr size_t kSmall = 40;
// Above every link's eager limit.
constexpr size_t kLarge = 300 * kKiB + 5;
constexpr uint64_t kAnyTag = ~uint64_t{0};

// Sizes on both sides of the points where a link or the protocol changes method.
std::vector<size_t> telling_sizes();

// Whether to try every variant of a case. On a kernel's adapter only a long run does.
inline bool thorough() { return scaled(0, 1, 1) == 1; }

// Tests of this fixture run on FI_EP_RDM and, if thorough(), on FI_EP_MSG.
class EitherType : public testing::TestWithParam<fi_ep_type> {
protected:
    static Options with(Options options = {}) {
        options.type = GetParam();
        return options;
    }
};
std::vector<fi_ep_type> endpoint_types();
std::string type_name(const testing::TestParamInfo<fi_ep_type>& type);

#define IBX_SUITE_ON_EITHER_TYPE(Suite)                                             \
    using Suite = EitherType; /* NOLINT(bugprone-macro-parentheses): a type name */ \
    INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(endpoint_types()), type_name)

template <class Value>
Buffer bytes_of(Value& value) {
    return {reinterpret_cast<uint8_t*>(&value), sizeof value};
}

// Gives what is in flight time to arrive, then expects that the node has no entry left.
void expect_quiet(Node& node, Where where = {});

// Waits for a counter, which must end at exactly this value and with no errors.
void expect_count(fid_cntr* counter, uint64_t value, Where where = {});

// Waits for a send and then a receive to succeed, and returns the receive's entry.
Completion finish_both(Pair& pair, Operation sent_by_a, Operation received_by_b, Where where = {});

// An address on this host at which nothing listens any longer.
Address vacated_address(const Options& options = {});

// The addresses of this host's interfaces, of AF_INET or AF_INET6.
std::vector<Address> interface_addresses(sa_family_t family);

// The number of the endpoint's worker, within its domain.
int worker_of(fid_ep* ep);

// A buffer of patterned bytes that peers may read and write.
struct Window {
    Window(Node& node, size_t size, uint64_t seed) : bytes(size, seed), region(node.expose(bytes)) {}
    Window(Node& node, size_t size) : bytes(size), region(node.expose(bytes)) {}

    Payload bytes;
    Region region;
    Remote remote = region.remote;
};

// Bodies for a Partner.
// Returns each message to the parent with the same tag, until the parent notifies it.
void echo(Node& node, fi_addr_t parent, Pipe& pipe);
// Sends a patterned message to a process that runs echo(), and checks the answer.
void round_trip(Node& node, fi_addr_t to, size_t size, Where where = {});

} // namespace ibx::test
