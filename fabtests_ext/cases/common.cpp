#include "cases/common.h"

#include <ifaddrs.h>
#include <netinet/in.h>

namespace ibx::test {

std::vector<size_t> telling_sizes() {
    std::vector<size_t> sizes{0, 1, 8, 33, 200, 1024, 1025, 4096, 8193, 64 * kKiB + 1, kLarge};
    if (!thorough()) return sizes;
    for (size_t power = 16; power <= kMiB; power *= 2)
        sizes.insert(sizes.end(), {power - 1, power, power + 1});
    return sizes;
}

std::vector<fi_ep_type> endpoint_types() {
    if (!thorough()) return {FI_EP_RDM};
    return {FI_EP_RDM, FI_EP_MSG};
}

std::string type_name(const testing::TestParamInfo<fi_ep_type>& type) {
    return type.param == FI_EP_RDM ? "Rdm" : "Msg";
}

void expect_quiet(Node& node, Where where) {
    progress_for(scaled(20, 3, 20) * 1ms);
    require(node.pending() == 0, "no further entry arrives", where);
}

void expect_count(fid_cntr* counter, uint64_t value, Where where) {
    wait_until(
        "the counter gets there", [&] { return fi_cntr_read(counter) + fi_cntr_readerr(counter) >= value; },
        where);
    progress_for(1ms);
    require(fi_cntr_readerr(counter) == 0, "no error is counted", where);
    if (const uint64_t count = fi_cntr_read(counter); count != value)
        fail("the counter is at " + std::to_string(count) + ", not " + std::to_string(value), where);
}

Completion finish_both(Pair& pair, Operation sent_by_a, Operation received_by_b, Where where) {
    pair.a.finish(sent_by_a, where);
    return pair.b.finish(received_by_b, where);
}

std::vector<Address> interface_addresses(sa_family_t family) {
    std::vector<Address> found;
    ifaddrs* interfaces = nullptr;
    check_system(getifaddrs(&interfaces));
    for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
        if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
        std::memcpy(&found.emplace_back().storage, entry->ifa_addr,
                    family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    }
    freeifaddrs(interfaces);
    return found;
}

int worker_of(fid_ep* ep) {
    const std::string text = dump(ep), label = " worker=";
    return std::stoi(text.substr(text.find(label) + label.size()));
}

Address vacated_address(const Options& options) {
    return options.type == FI_EP_RDM ? Node(options).name() : Listener(options).name();
}

void echo(Node& node, fi_addr_t parent, Pipe& pipe) {
    const Mapping untouched(16 * kMiB);
    Payload placed(places_buffers() ? 2 * kMiB : 0);
    const Buffer buffer = places_buffers() ? Buffer(placed) : Buffer(untouched);
    for (;;) {
        Operation received = node.receive(buffer, 0, kAnyTag);
        wait_until("there is work", [&] { return node.has_finished(received) || pipe.readable(); });
        if (!node.has_finished(received)) return node.endpoint.reset();
        const Completion entry = node.finish(received);
        node.finish(node.send(parent, buffer.first(entry.len), entry.tag));
    }
}

void round_trip(Node& node, fi_addr_t to, size_t size, Where where) {
    static uint64_t tag = 0xEC40'0000;
    const Payload message(size, ++tag);
    Payload answer(size);
    Operation received = node.receive(answer, tag, 0, FI_ADDR_UNSPEC, where);
    node.finish(node.send(to, message, tag, 0, where), where);
    require(node.finish(received, where).len == size, "the whole message comes back", where);
    check_pattern(answer, tag, where);
}

} // namespace ibx::test
