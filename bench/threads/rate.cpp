// How the rate of small messages grows with threads.
//
// Each thread drives both ends of its own stream, so that no CPU goes to a partner process and a host with
// two can measure two threads. All senders are endpoints of one domain, and all receivers of a second.
#include "harness/harness.h"

#include <rdma/fi_tagged.h>
#include <sched.h>

#include <algorithm>
#include <barrier>

namespace ibx::test {
namespace {

constexpr int kWindow = 64;
constexpr int kRounds = 41;
constexpr auto kRoundTime = 10ms;

using Domains = std::array<std::shared_ptr<Domain>, 2>;

Domains open_domains(const Options& options) {
    const auto open = [&] { return std::make_shared<Domain>(first_info(hints_for(options).get())); };
    return {open(), open()};
}

class Stream {
public:
    Stream(const Domains& domains, const Options& options)
        : sender_(domains[0], options),
          receiver_(domains[1], options),
          to_(sender_.insert(receiver_.name())) {
        exchange(sender_, to_, receiver_, sizeof next_);
        sender_.pause();
        receiver_.pause();
    }

    // In messages a second.
    double run() {
        uint64_t messages = 0;
        const Clock::time_point start = Clock::now();
        for (; Clock::now() < start + kRoundTime; messages += kWindow) move_window();
        return double(messages) / std::chrono::duration<double>(Clock::now() - start).count();
    }

private:
    void move_window() {
        uint64_t values[kWindow];
        for (uint64_t& value : values) {
            if (fi_trecv(receiver_.ep(), &value, sizeof value, nullptr, FI_ADDR_UNSPEC, 0, 0, &value) != 0)
                fail("a receive was refused");
        }
        fi_cq_tagged_entry entries[kWindow];
        for (long sent = 0, received = 0; received < kWindow;) {
            for (; sent < kWindow && fi_tinject(sender_.ep(), &next_, sizeof next_, to_, 0) == 0; ++next_)
                ++sent;
            received += std::max<long>(fi_cq_read(receiver_.cq.get(), entries, kWindow), 0);
            if (received < kWindow) fi_cq_read(sender_.cq.get(), entries, 1);
        }
        if (values[kWindow - 1] != next_ - 1) fail("a message is wrong");
    }

    Node sender_;
    Node receiver_;
    const fi_addr_t to_;
    uint64_t next_ = 0;
};

std::vector<int> allowed_cpus() {
    cpu_set_t allowed;
    check_system(sched_getaffinity(0, sizeof allowed, &allowed));
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    }
    return cpus;
}

void bind_to(int cpu) {
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    check_system(sched_setaffinity(0, sizeof one, &one));
}

double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

// Each round runs one thread alone and then all together, so that a host whose speed drifts slows both alike.
void compare(size_t threads, fi_threading threading, bool share_domains) {
    const Options options{.caps = FI_TAGGED, .threading = threading};
    const std::vector<int> cpus = allowed_cpus();
    const Domains shared = open_domains(options);
    std::deque<Stream> streams;
    while (streams.size() < threads)
        streams.emplace_back(share_domains ? shared : open_domains(options), options);

    std::vector<double> alone(kRounds), together(kRounds), ratios(kRounds);
    std::barrier step(static_cast<ptrdiff_t>(threads));
    in_threads(threads, [&](size_t index) {
        bind_to(cpus[index]);
        for (size_t round = 0; round < kRounds; ++round) {
            step.arrive_and_wait();
            if (round % threads == index) alone[round] = streams[index].run();
            step.arrive_and_wait();
            std::atomic_ref(together[round]) += streams[index].run();
        }
    });
    std::ranges::transform(together, alone, ratios.begin(), std::divides());
    std::printf("million messages a second: %.1f with 1 thread, %.1f with %zu; median ratio %.2f\n",
                median(alone) / 1e6, median(together) / 1e6, threads, median(ratios));
}

void report(fi_threading threading, bool share_domains) {
    for (size_t threads = 2; threads <= std::min<size_t>(allowed_cpus().size(), 16); threads *= 2)
        compare(threads, threading, share_domains);
}

TEST(Cost, OfAFurtherWorker) {
    constexpr size_t kFurther = 8;
    const auto open_further = [](const char* workers) {
        const Setting limit("FI_IBX_WORKERS", workers);
        const Options options{.caps = FI_TAGGED, .threading = FI_THREAD_SAFE};
        Node first(options);
        const Footprint before = footprint();
        std::deque<Node> nodes;
        while (nodes.size() < kFurther) nodes.emplace_back(first.domain, options);
        const Footprint after = footprint();
        std::printf(
            "FI_IBX_WORKERS=%s: a further endpoint takes %ld KiB resident, %ld KiB pinned, %zu descriptors\n",
            workers, long(after.resident_bytes - before.resident_bytes) / long(kFurther * kKiB),
            long(after.pinned_bytes - before.pinned_bytes) / long(kFurther * kKiB),
            (after.fds - before.fds) / kFurther);
    };
    open_further("1");
    open_further("16");
}

TEST(Rate, OnEndpointsOfOneDomain) { report(FI_THREAD_SAFE, true); }

// Nothing is shared here, so this is what the machine allows.
TEST(Rate, OnADomainForEachThread) { report(FI_THREAD_DOMAIN, false); }

} // namespace
} // namespace ibx::test
