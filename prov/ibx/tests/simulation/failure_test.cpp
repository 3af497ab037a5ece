// Fails each allocation, and each verbs or rdma_cm call, in turn. Every run must end, with the right data or
// with an error, and leave nothing behind.
#include "simulation/allocations.h"
#include "simulation/stage.h"

namespace ibx::simulation {
namespace {

// The sender hears of delivery, so that a receive is awaited only when it is sure to finish.
void transfer_message(Node& sender, fi_addr_t to, Node& receiver, Buffer memory, size_t size, bool expected) {
    const Buffer message = memory.first(size);
    const Buffer buffer = memory.last(size);
    fill(message, size);
    Operation received = expected ? receiver.receive(buffer, size) : nullptr;
    const Operation sent = sender.send(to, message, size, FI_DELIVERY_COMPLETE);
    if (!expected) {
        pass(100ms);
        received = receiver.receive(buffer, size);
    }
    sender.finish(sent);
    receiver.finish(received);
    EXPECT_TRUE(has_pattern(buffer, size));
}

void transfer_everything(Node& a, fi_addr_t to_b, Node& b, Buffer memory) {
    for (const size_t size : {size_t{8}, 12 * kKiB, 100 * kKiB}) {
        for (const bool expected : {true, false}) transfer_message(a, to_b, b, memory, size, expected);
    }
    const Buffer target = memory.last(64 * kKiB);
    const Buffer local = memory.first(target.size());
    const Region region = b.expose(target);
    fill(local, 1);
    a.finish(a.write(to_b, local, region.remote, FI_DELIVERY_COMPLETE));
    EXPECT_TRUE(has_pattern(target, 1));
    fill(target, 2);
    a.finish(a.read(to_b, local, region.remote));
    EXPECT_TRUE(has_pattern(local, 2));
    a.finish(a.start([&](Operation context) {
        return fi_fetch_atomic(a.ep(), local.data(), 1, nullptr, &local[8], nullptr, to_b,
                               region.remote.address, region.remote.key, FI_UINT64, FI_SUM, context);
    }));
}

// Closes in the open, where Node's destructor would first read statistics, which may fail too.
void close(Node& node) { EXPECT_EQ(try_close(node.endpoint), 0); }

void unconnected_life(Buffer memory) {
    Pair pair({.wait = FI_WAIT_FD}, {.counted = FI_RECV});
    transfer_everything(pair.a, pair.to_b, pair.b, memory);
    close(pair.a);
    close(pair.b);
}

void connected_life(Buffer memory) {
    const Options options{.type = FI_EP_MSG, .mr_mode = kApplicationKeys};
    Listener listener(options);
    Node client(options);
    const Address address = listener.name();
    check(fi_connect(client.ep(), &address.storage, "hello", 5));
    pass(kConnectTimeout / 2);
    uint32_t type = 0;
    fi_eq_cm_entry entry{};
    check(fi_eq_read(listener.eq.get(), &type, &entry, sizeof entry, 0));
    const auto server = listener.endpoint_for({.info = Info(entry.info)});
    check(fi_accept(server->ep(), nullptr, 0));
    expect_event(client.eq.get(), FI_CONNECTED);
    expect_event(server->eq.get(), FI_CONNECTED);
    transfer_everything(client, FI_ADDR_UNSPEC, *server, memory);
    check(fi_shutdown(client.ep(), 0));
    close(client);
    close(*server);
}

struct Fault {
    void (*plant)(uint64_t nth);
    std::string (*struck)();
};

constexpr Fault kAllocations{fail_allocation, failed_allocation};
constexpr Fault kCalls{[](uint64_t nth) { sim::fail_call(nth); }, sim::failed_call};

// Says which function failed, if the run got that far.
std::string run(void (*life)(Buffer), const Fault& fault, uint64_t nth, size_t& errors) {
    const Mapping memory(256 * kKiB);
    Stage stage;
    stage.set("FI_IBX_CREDITS", "4");
    fault.plant(nth);
    try {
        life(memory);
    } catch (const std::runtime_error& error) {
        ++errors;
        EXPECT_NE(fault.struck(), "") << error.what();
    } catch (const Stalled&) {
        ADD_FAILURE() << "an operation never ended";
    }
    std::string name = fault.struck();
    fault.plant(0);
    return name;
}

void fail_each(void (*life)(Buffer), const Fault& fault) {
    size_t errors = 0;
    provider_holdings();
    run(life, fault, 0, errors); // What a process sets up once stays.
    const Holdings before = provider_holdings();
    const size_t fds = footprint().fds;
    const uint64_t first = variable("IBX_FAULT").empty() ? 1 : std::stoull(variable("IBX_FAULT"));
    uint64_t nth = first;
    for (;; ++nth) {
        const std::string name = run(life, fault, nth, errors);
        const Holdings after = provider_holdings();
        EXPECT_EQ(after.blocks, before.blocks);
        EXPECT_EQ(after.mapped_bytes, before.mapped_bytes);
        EXPECT_EQ(footprint().fds, fds);
        ASSERT_FALSE(testing::Test::HasFailure())
            << "when " << name << " fails; start there with IBX_FAULT=" << nth;
        if (name.empty()) break;
    }
    std::printf("%lu faults planted, of which %zu reached the application\n", nth - first, errors);
    EXPECT_GT(errors, 0U);
}

TEST(EachFailure, OfAnAllocationUnconnected) { fail_each(unconnected_life, kAllocations); }
TEST(EachFailure, OfAnAllocationConnected) { fail_each(connected_life, kAllocations); }
TEST(EachFailure, OfACallUnconnected) { fail_each(unconnected_life, kCalls); }
TEST(EachFailure, OfACallConnected) { fail_each(connected_life, kCalls); }

TEST(EachFailure, WithoutIpoib) {
    if (on_iwarp()) GTEST_SKIP() << "iWARP needs rdma_cm";
    const Setting no_ip("IBX_SIM_NO_IP", "1");
    fail_each(connected_life, kAllocations);
    if (!long_run()) return;
    fail_each(unconnected_life, kAllocations);
    fail_each(connected_life, kCalls);
}

} // namespace
} // namespace ibx::simulation
