// Two hosts with several ports each, and the faults that can strike their paths.
#pragma once

#include <algorithm>

#include "simulation/hosts.h"

namespace ibx::simulation {

// The adapters of two hosts that have two ports each.
constexpr int kFirstOfA = 0;
constexpr int kFirstOfB = 1;
constexpr int kSecondOfA = 2;
constexpr int kSecondOfB = 3;
constexpr std::initializer_list<int> kAllPorts{kFirstOfA, kFirstOfB, kSecondOfA, kSecondOfB};

constexpr size_t kStreamLength = 32;
constexpr size_t kOnlyProbes = 4 * kKiB;
constexpr Span kReturnLimit = 9s; // probes of a lost rail are at most 8 s apart

struct Plan {
    std::vector<size_t> ports{2, 2};
    Wiring wiring = Wiring::one_subnet;
    std::vector<sim::PortShape> shapes;
    const char* rails = "auto";
    fi_ep_type type = FI_EP_RDM;
    int mr_mode = kProviderKeys;
    uint64_t order = FI_ORDER_SAS;
    uint16_t port_of_b = 0;
    bool reports_psn = true;
    size_t memlock = SIZE_MAX; // for both nodes together
    sim::Quirks quirks;
};

enum class Traffic { messages, reads, writes };

struct PathFault {
    const char* name;
    void (*set)(int adapter, bool working);
    Span limit; // for traffic to move to another rail
};

inline void set_adapter(int adapter, bool present) {
    if (present) return sim::restore_adapter(adapter);
    sim::remove_adapter(adapter);
}

constexpr PathFault kPortDown{"port down", sim::set_port, 100ms};
constexpr PathFault kRemoval{"adapter removed", set_adapter, 100ms};
constexpr PathFault kSilentCut{"cable cut", sim::set_cable, 2s};

// Nodes A and B on two hosts, whose adapters take as long as real ones, with the default peer timeout.
class Job {
public:
    explicit Job(const Plan& plan = {})
        : plan_(plan),
          hosts_(plan.ports, plan.wiring),
          stage_(hosts_.configure({.ports = plan.shapes,
                                   .memlock_bytes = plan.memlock,
                                   .retry_stretch = 1,
                                   .reports_psn = plan.reports_psn,
                                   .limit_rates = true,
                                   .quirks = plan.quirks})) {
        stage_.set("FI_IBX_PEER_TIMEOUT", "30s");
        a = open(0);
        if (plan.type == FI_EP_RDM) {
            b = open(1, plan.port_of_b);
            to_b = a->insert(b->name());
        } else {
            const OnHost host(hosts_.adapters_of(1), plan.rails);
            Listener listener(on_adapter(1, {.type = FI_EP_MSG}));
            b = connect(*a, listener, listener.name());
        }
        region_ = b->expose(remote_);
    }

    std::unique_ptr<Node> open(int host, uint16_t port = 0) const {
        const OnHost on_host(hosts_.adapters_of(host), plan_.rails);
        return std::make_unique<Node>(
            on_adapter(host, {.type = plan_.type, .mr_mode = plan_.mr_mode, .order = plan_.order}, port));
    }

    // Makes every connection that large transfers need.
    void warm_up() {
        stream(Traffic::messages);
        pass(100ms);
    }

    // Moves 32 MiB, and gives the rate in Gb/s.
    double stream(Traffic traffic) {
        const Buffer source = traffic == Traffic::reads ? remote_ : local_;
        const Buffer sink = traffic == Traffic::reads ? local_ : remote_;
        fill(source, ++seed_);
        const Span start = elapsed();
        std::vector<Operation> at_a;
        std::vector<Operation> at_b;
        for (size_t count = 0; count < kStreamLength; ++count) {
            if (traffic == Traffic::reads) {
                at_a.push_back(a->read(to_b, local_, region_.remote));
            } else if (traffic == Traffic::writes) {
                at_a.push_back(a->write(to_b, local_, region_.remote, FI_DELIVERY_COMPLETE));
            } else {
                at_b.push_back(b->receive(remote_, 1));
                at_a.push_back(a->send(to_b, local_, 1));
            }
        }
        for (const Operation operation : at_a) a->finish(operation);
        for (const Operation operation : at_b) b->finish(operation);
        check_pattern(sink, seed_);
        return 8.0 * kStreamLength * kMiB / double((elapsed() - start).count());
    }

    // The part of a stream that goes through the adapter.
    double share_of(int adapter, Traffic traffic = Traffic::messages) {
        const uint64_t before = sim::bytes_through(adapter);
        stream(traffic);
        return double(sim::bytes_through(adapter) - before) / (kStreamLength * kMiB);
    }

    // Strikes while large messages are on their way, sends small ones after them, and gives the time until
    // all have arrived.
    Span send_through(const std::function<void()>& fault) {
        constexpr size_t kCount = 8;
        std::vector<Payload> messages;
        std::vector<Payload> buffers;
        std::vector<Operation> receives;
        std::vector<Operation> sends;
        for (size_t index = 0; index < kCount; ++index) {
            messages.emplace_back(index < kCount / 2 ? kMiB : 8, index);
            receives.push_back(b->receive(buffers.emplace_back(messages.back().size()), 0, ~uint64_t{0}));
        }
        const auto send_next = [&] { sends.push_back(a->send(to_b, messages[sends.size()], sends.size())); };
        const uint64_t before = bytes_at_a();
        while (sends.size() < kCount / 2) send_next();
        wait_until("data is on its way", [&] { return bytes_at_a() > before + kMiB / 2; });
        fault();
        const Span start = elapsed();
        while (sends.size() < kCount) send_next();
        for (size_t index = 0; index < kCount; ++index) {
            EXPECT_EQ(b->finish(receives[index]).tag, index);
            a->finish(sends[index]);
            check_pattern(buffers[index], index);
        }
        return elapsed() - start;
    }

    // Strikes when the start of a write has landed, which the target reuses at once. Gives the write's error.
    int write_through(const std::function<void()>& fault) {
        const Buffer start = remote_.first(4 * kKiB);
        fill(local_, ++seed_);
        const Operation written = a->write(to_b, local_, region_.remote, FI_DELIVERY_COMPLETE);
        wait_until("the write has begun to land", [&] { return has_pattern(start, seed_); });
        std::ranges::fill(start, kBlank);
        fault();
        const int error = a->outcome(written).err;
        pass(1min);
        EXPECT_TRUE(is_blank(start));
        EXPECT_TRUE(error != 0 ||
                    std::ranges::equal(local_.subspan(start.size()), remote_.subspan(start.size())));
        return error;
    }

    Operation start_write(size_t size) {
        return a->write(to_b, local_.first(size), region_.remote, FI_DELIVERY_COMPLETE);
    }

    Span time_a_small_message() {
        const Span start = elapsed();
        exchange(*a, to_b, *b, 8);
        return elapsed() - start;
    }

    void close_b() {
        region_ = {};
        b.reset();
    }

    void expect_no_error_entry() {
        pass(1min);
        EXPECT_EQ(a->pending() + b->pending(), 0U) << log.text();
    }

private:
    [[nodiscard]] uint64_t bytes_at_a() const {
        uint64_t bytes = 0;
        for (const int adapter : hosts_.adapters_of(0)) bytes += sim::bytes_through(adapter);
        return bytes;
    }

    Plan plan_;
    Hosts hosts_;
    Stage stage_;
    Mapping local_{kMiB};
    Mapping remote_{kMiB};
    uint64_t seed_ = 0;

public:
    LogCapture log;
    std::unique_ptr<Node> a;
    std::unique_ptr<Node> b;
    fi_addr_t to_b = FI_ADDR_UNSPEC;

private:
    Region region_; // closes before B does
};

inline void expect_in_time(Span pause, const PathFault& fault) {
    std::printf("%s: a pause of %ld ms\n", fault.name, long(pause / 1ms));
    EXPECT_LE(pause, fault.limit);
}

// Runs the check for each kind of fault on each of the adapters.
inline void for_each_fault(std::initializer_list<int> adapters,
                           const std::function<void(const PathFault&, int adapter)>& check) {
    for (const PathFault& fault : {kPortDown, kRemoval, kSilentCut}) {
        for (const int adapter : adapters) {
            set_watchdog(3 * kPatience); // each is a whole job, and gets the time of one test
            SCOPED_TRACE(std::string(fault.name) + " at sim" + std::to_string(adapter));
            EXPECT_NO_THROW(check(fault, adapter));
        }
    }
}

} // namespace ibx::simulation
