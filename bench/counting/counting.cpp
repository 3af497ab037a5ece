// Prints one line of JSON for each count. Instruction totals are in callgrind's dump of the same name.
#include "counting/counting.h"

#include <valgrind/callgrind.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "counting/verbs_tap.h"
#include "transport/local_pair.h"

namespace ibx::bench {
namespace {

constexpr size_t kCountedSize = 8;
constexpr size_t kLarge = size_t{1} << 20;
constexpr size_t kBurst = 64;
constexpr size_t kWarmUpRounds = 64;           // by then a window of datagrams has been in flight
constexpr size_t kWarmUpRoundsInMemory = 1024; // ibx takes some hundred polls to see that a ring is busy
constexpr size_t kTalliedRounds = 8;

struct Node {
    Node(const TransportOptions& options, size_t max_size)
        : buffers(max_size),
          transport(open_transport(options, buffers.all())),
          endpoint(transport->open_endpoint()) {}

    Buffers buffers;
    std::unique_ptr<Transport> transport;
    std::unique_ptr<Endpoint> endpoint;
};

class Pair {
public:
    Pair(const Options& options, size_t max_size)
        : near_(options.transport, max_size), far_(options.transport, max_size), settle_(options.settle_us) {
        introduce(sender_, near_.buffers, receiver_, far_.buffers);
    }

protected:
    void prepare(size_t size) {
        source_ = near_.buffers.source(size);
        sink_ = far_.buffers.sink(size);
        fill_pattern(source_, ++seed_);
    }

    void verify() const {
        if (!holds_pattern(sink_, seed_)) throw std::runtime_error("wrong data arrived");
    }

    void settle() const {
        if (settle_.count() > 0) std::this_thread::sleep_for(settle_);
    }

    Node near_;
    Node far_;
    Endpoint& sender_ = *near_.endpoint;
    Endpoint& receiver_ = *far_.endpoint;
    Bytes source_;
    Bytes sink_;

private:
    std::chrono::microseconds settle_;
    uint64_t seed_ = 0;
};

template <class Call>
void counted(Call call) {
    CALLGRIND_TOGGLE_COLLECT;
    call();
    CALLGRIND_TOGGLE_COLLECT;
}

// Each operation is started and given time to arrive; then each side polls once.
class InstructionCounter : Pair {
public:
    explicit InstructionCounter(const Options& options)
        : Pair(options, kCountedSize),
          rounds_(options.rounds),
          warm_up_rounds_(options.settle_us > 0 ? kWarmUpRounds : kWarmUpRoundsInMemory) {}

    void run() {
        sender_.attach(receiver_.expose());
        prepare(kCountedSize);
        for (size_t i = 0; i < warm_up_rounds_; ++i) pass(SendMode::Fastest);
        CALLGRIND_START_INSTRUMENTATION;
        measure("nothing", [] { counted([] {}); });
        measure("empty_poll", [&] { poll(receiver_); });
        measure_transfer("message", [&] { pass(SendMode::Fastest); });
        measure_transfer("reported_message", [&] { pass_reported(); });
        if (far_.transport->supports(Feature::Matching))
            measure_transfer("unexpected_message", [&] { pass_unexpected(); });
        measure_transfer("delivered_message", [&] { pass(SendMode::Delivered); });
        measure_transfer("write", [&] { write<&Endpoint::try_write>(); });
        measure_transfer("transmitted_write", [&] { write<&Endpoint::try_transmit_write>(); });
        CALLGRIND_STOP_INSTRUMENTATION;
    }

private:
    template <class Round>
    void measure(const char* name, Round round) {
        for (size_t i = 0; i < warm_up_rounds_; ++i) round();
        CALLGRIND_ZERO_STATS;
        calls_ = repeated_polls_ = 0;
        for (size_t i = 0; i < rounds_; ++i) round();
        CALLGRIND_DUMP_STATS_AT(name);
        std::printf("{\"name\": \"%s\", \"rounds\": %zu, \"calls\": %zu, \"repeated_polls\": %zu}\n", name,
                    rounds_, calls_, repeated_polls_);
    }

    template <class Round>
    void measure_transfer(const char* name, Round round) {
        prepare(kCountedSize);
        measure(name, round);
        verify();
    }

    void pass(SendMode mode) {
        start([&] { return receiver_.try_receive(sink_, Tag{}); });
        start([&] { return sender_.try_send(source_, Tag{}, mode); });
        complete();
    }

    void pass_reported() {
        start([&] { return receiver_.try_receive(sink_, Tag{}); });
        start([&] { return sender_.try_reported_send(source_, Tag{}); });
        complete();
    }

    // It takes one poll more than a message whose receive is there first.
    void pass_unexpected() {
        start([&] { return sender_.try_send(source_, Tag{}, SendMode::Fastest); });
        settle();
        poll(receiver_);
        start([&] { return receiver_.try_receive(sink_, Tag{}); });
        complete();
    }

    template <auto try_write>
    void write() {
        start([&] {
            if (!(sender_.*try_write)(source_, far_.buffers.offset_of(sink_.data()))) return false;
            sender_.flush();
            return true;
        });
        complete();
    }

    template <class Attempt>
    void start(Attempt attempt) {
        for (bool started = false;; poll_again()) {
            counted([&] { started = attempt(); });
            ++calls_;
            if (started) return;
        }
    }

    void complete() {
        settle();
        poll(receiver_);
        if (!is_idle(sender_)) settle();
        poll(sender_);
        while (!is_idle(sender_) || !is_idle(receiver_)) poll_again();
    }

    void poll(Endpoint& endpoint) {
        counted([&] { endpoint.progress(); });
        ++calls_;
    }

    // Needed when something came late, or takes a library more than one poll.
    void poll_again() {
        settle();
        poll(receiver_);
        poll(sender_);
        repeated_polls_ += 2;
    }

    size_t rounds_;
    size_t warm_up_rounds_;
    size_t calls_ = 0;
    size_t repeated_polls_ = 0;
};

class VerbsCounter : Pair {
public:
    VerbsCounter(const Options& options, VerbsTally& tally) : Pair(options, kLarge), tally_(tally) {}

    void run() {
        measure("burst", kCountedSize, [&] { burst(); });
        measure("large_message", kLarge, [&] { pass_message(sender_, source_, receiver_, sink_); });
    }

private:
    template <class Round>
    void measure(const char* name, size_t size, Round round) {
        prepare(size);
        round();
        drain();
        tally_.clear();
        for (size_t i = 0; i < kTalliedRounds; ++i) {
            round();
            drain();
        }
        verify();
        std::printf("{\"name\": \"%s\", \"rounds\": %zu, \"doorbells\": %" PRIu64
                    ", \"work_requests\": %" PRIu64 ", \"frames\": %" PRIu64 ", \"cq_entries\": %" PRIu64
                    "}\n",
                    name, kTalliedRounds, tally_.doorbells.load(), tally_.work_requests.load(),
                    tally_.frames.load(), tally_.cq_entries.load());
    }

    void burst() {
        for (size_t i = 0; i < kBurst; ++i) receiver_.receive(sink_, Tag{});
        for (size_t i = 1; i <= kBurst; ++i) {
            const SendMode mode = i < kBurst ? SendMode::More : SendMode::Last;
            progress_both_until(sender_, receiver_, [&] { return sender_.try_send(source_, Tag{}, mode); });
        }
        progress_both_until(sender_, receiver_, [&] { return is_idle(sender_) && is_idle(receiver_); });
    }

    // Collects the completions and credits that trail a transfer.
    void drain() {
        for (int i = 0; i < 4; ++i) {
            settle();
            receiver_.progress();
            sender_.progress();
        }
    }

    VerbsTally& tally_;
};

} // namespace

int count_work(const Options& options) {
    if (options.count == "instructions") {
        InstructionCounter(options).run();
    } else if (options.count == "verbs") {
        VerbsCounter(options, tap_verbs()).run();
    } else {
        throw std::invalid_argument("--count takes instructions or verbs, not '" + options.count + "'");
    }
    return 0;
}

} // namespace ibx::bench
