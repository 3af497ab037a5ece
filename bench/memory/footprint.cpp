// Prints what a peer and an address cost in resident memory, and fails above the promised bounds.
#include <link.h>
#include <malloc.h>
#include <netinet/in.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "harness/harness.h"

namespace ibx::test {
namespace {

// Counted from the page tables. VmRSS lags by many pages for each CPU.
double resident_kib() {
    std::ifstream totals("/proc/self/smaps_rollup");
    std::string word;
    while (totals >> word && word != "Rss:") continue;
    double kib = 0;
    totals >> kib;
    return kib;
}

// The kernel maps a library's pages 64 KiB at a time, on first use, which would count as the peers' cost.
void page_in_libraries() {
    const auto page_in = [](dl_phdr_info* library, size_t, void*) {
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
            if (segment.p_type != PT_LOAD) continue;
            const auto* start = reinterpret_cast<const volatile char*>(library->dlpi_addr + segment.p_vaddr);
            for (size_t offset = 0; offset < segment.p_filesz; offset += 4 * kKiB)
                static_cast<void>(start[offset]);
        }
        return 0;
    };
    dl_iterate_phdr(page_in, nullptr);
}

// Enough to go round a peer's rings and queues, whose pages are resident only once they are touched.
size_t round_trips() { return on_verbs() ? 70 : 600; }

// These two keep no record of their operations, unlike Node's own calls, so the test adds no memory.
void say(Node& node, fi_addr_t to) {
    static const Bytes message(64);
    node.inject(to, message, 0);
}

void hear(Node& node) {
    static Bytes buffer(64);
    post([&] {
        return fi_trecv(node.ep(), buffer.data(), buffer.size(), nullptr, FI_ADDR_UNSPEC, 0, 0, &node);
    });
    node.finish(&node);
}

// One process's endpoints, which answer whatever the measured process sends.
void serve_as_peers(Pipe& parent, size_t count) {
    const auto measured = parent.receive<Address>();
    const auto domain = std::make_shared<Domain>(first_info(hints_for({}).get()));
    std::deque<Node> nodes;
    for (size_t i = 0; i < count; ++i) {
        Node& node = nodes.emplace_back(domain, Options{});
        const fi_addr_t back = node.insert(measured);
        parent.send(node.name());
        for (size_t trip = 0; trip < round_trips(); ++trip) hear(node), say(node, back);
        parent.await();
        node.pause();
    }
    parent.notify();
    for (;;) pause();
}

void connect_peers(Node& node, std::deque<Child>& processes, size_t count) {
    // Each peer on shm is a process, as in a job. On verbs that makes no difference to this side.
    const size_t per_process = on_verbs() ? count : 1;
    for (size_t done = 0; done < count; done += per_process) {
        Child& process =
            processes.emplace_back([per_process](Pipe& parent) { serve_as_peers(parent, per_process); });
        process.send(node.name());
        for (size_t i = 0; i < per_process; ++i) {
            const fi_addr_t peer = node.insert(process.receive<Address>());
            for (size_t trip = 0; trip < round_trips(); ++trip) say(node, peer), hear(node);
            process.notify();
        }
        process.await();
    }
}

TEST(Footprint, OfAFurtherPeer) {
    constexpr size_t kFirstPeers = 3;
    const size_t further = scaled(16, 16, 128);
    Node node;
    std::deque<Child> processes;
    connect_peers(node, processes, kFirstPeers);
    page_in_libraries();
    const double before = resident_kib();
    connect_peers(node, processes, further);
    const double each = (resident_kib() - before) / further;
    std::printf("%s: %.1f KiB for each of %zu further peers; %zu KiB pinned in all\n",
                variable("FI_IBX_LINK").c_str(), each, further, footprint().pinned_bytes / kKiB);
    EXPECT_EQ(node.statistic("connections"), kFirstPeers + further);
    EXPECT_LE(each, on_verbs() ? 64 : 33);
}

TEST(Footprint, OfAnUnusedAddress) {
    Child([](Pipe&) {
        constexpr size_t kCount = 100'000;
        Node node;
        Address address = node.name();
        auto& ipv4 = reinterpret_cast<sockaddr_in&>(address.storage);
        const double before = resident_kib();
        for (uint32_t i = 0; i < kCount; ++i) {
            ipv4.sin_addr.s_addr = htonl(INADDR_LOOPBACK + i);
            node.insert(address);
        }
        const double each = (resident_kib() - before) * kKiB / kCount;
        std::printf("%.0f bytes for each of %zu unused addresses\n", each, kCount);
        std::fflush(stdout);
        EXPECT_LE(each, 128);
    }).join();
}

// The simulated adapter reaches no other process, so this counts both ends of each connection, and the
// simulation's own queues.
// Resident memory would not do here: the first peers fit into pages that the allocator already holds.
double heap_kib() {
    const struct mallinfo2 heap = mallinfo2();
    return double(heap.uordblks + heap.hblkhd) / kKiB;
}

// The pools follow the traffic and not the peers, so they are held to their own limit.
void expect_linear_growth(bool past_the_bound) {
    constexpr size_t kFirstPeers = 256, kPeers = 4096, kMostPoolKib = 74 * kKiB;
    allow_all_descriptors();

    Node node, first_peer;
    std::deque<Node> peers;
    std::vector<fi_addr_t> addresses;
    for (size_t i = 0; i < kPeers; ++i) {
        Node& peer = peers.emplace_back(first_peer.domain, Options{});
        peer.pause();
        peer.insert(node.name());
        addresses.push_back(node.insert(peer.name()));
    }
    const double start = heap_kib();
    double first_slope = 0;
    std::printf("%6s %12s %10s %10s\n", "peers", "heap KiB", "KiB/peer", "pool KiB");
    for (size_t known = 0, count = kFirstPeers; count <= kPeers; known = count, count *= 2) {
        for (size_t i = known; i < count; ++i) say(peers[i], 0);
        for (size_t i = known; i < count; ++i) hear(node);
        for (size_t i = known; i < count; ++i) say(node, addresses[i]);
        for (size_t i = known; i < count; ++i) hear(peers[i]);
        const double added = heap_kib() - start, slope = added / count;
        const size_t pool_kib = node.statistic("pool_bytes") / kKiB;
        std::printf("%6zu %12.0f %10.1f %10zu\n", count, added, slope, pool_kib);
        if (count == kFirstPeers) first_slope = slope;
        EXPECT_LE(slope, 1.5 * first_slope);
        EXPECT_LE(pool_kib, kMostPoolKib);
    }
    EXPECT_EQ(node.statistic("connections"), kPeers);
    EXPECT_EQ(node.statistic("datagram_frames") > 0, past_the_bound);
}

TEST(Growth, IsLinearInSimulatedPeers) { expect_linear_growth(true); }

TEST(Growth, IsLinearInSimulatedQueuePairs) {
    const Setting bound("FI_IBX_MAX_CONNECTIONS", "8192");
    expect_linear_growth(false);
}

} // namespace
} // namespace ibx::test
