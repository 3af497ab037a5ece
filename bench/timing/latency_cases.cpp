// Cases with one message in flight. Their figure is half a round trip.
#include "timing/case.h"
#include "transport/local_pair.h"

namespace ibx::bench {
namespace {

constexpr size_t kSmall = 8;

Tag spare_tag(size_t index) { return Tag{1000 + index}; }

class PingPong : public Case {
public:
    using Case::Case;
    size_t messages_per_iteration() const override { return 2; }

protected:
    void run(size_t iterations) override { bounce(endpoint_, iterations); }

    void bounce(Endpoint& endpoint, size_t iterations) {
        const size_t bystanders = endpoint.pending_receives();
        const bool serves = leading();
        endpoint.receive(sink_, kDataTag);
        for (size_t left = iterations; left-- > 0;) {
            if (serves) endpoint.send(source_, kDataTag);
            // One receive ahead, so that posting is never late and never on the critical path.
            if (left > 0) endpoint.receive(sink_, kDataTag);
            endpoint.wait(bystanders + (left > 0 ? 1 : 0));
            if (!serves) endpoint.send(source_, kDataTag);
        }
        endpoint.wait(bystanders);
    }
};

// Each message is gathered from, and scattered to, pieces in an order that cannot be merged.
class FragmentedPingPong final : public PingPong {
public:
    using PingPong::PingPong;

private:
    static std::array<iovec, kMaxFragments> split(Bytes whole) {
        const size_t length = whole.size() / kMaxFragments;
        std::array<iovec, kMaxFragments> pieces{};
        for (size_t i = 0; i < kMaxFragments; ++i)
            pieces[kMaxFragments - 1 - i] = {&whole[i * length], length};
        return pieces;
    }

    void run(size_t iterations) override {
        const auto out = split(source_);
        const auto in = split(sink_);
        const auto gather = [&] { return endpoint_.try_gather(out, kDataTag); };
        for (size_t i = 0; i < iterations; ++i) {
            if (leading()) endpoint_.progress_until(gather);
            endpoint_.progress_until([&] { return endpoint_.try_scatter(in, kDataTag); });
            endpoint_.wait();
            if (!leading()) endpoint_.progress_until(gather);
        }
        endpoint_.wait();
    }
};

// Both sides have `depth` older receives posted, for other tags.
class BehindPostedReceives final : public PingPong {
public:
    BehindPostedReceives(const Side& side, size_t depth) : PingPong(side, kSmall), depth_(depth) {
        for (size_t i = 0; i < depth_; ++i) endpoint_.receive(side.buffers.signal_in(), spare_tag(i));
    }

    void finish() override {
        for (size_t i = 0; i < depth_; ++i) endpoint_.send(side_.buffers.signal_out(), spare_tag(i));
        endpoint_.wait();
    }

private:
    size_t depth_;
};

// Both sides are also connected to `count` endpoints that say nothing.
class AmongIdlePeers final : public PingPong {
public:
    AmongIdlePeers(const Side& side, size_t count)
        : PingPong(side, kSmall),
          crowd_transport_(open_transport(side.options, crowd_buffers_.all())),
          popular_(side.transport.open_endpoint()) {
        for (size_t i = 0; i < count; ++i) {
            crowd_.push_back(crowd_transport_->open_endpoint());
            introduce(*popular_, side.buffers, *crowd_.back(), crowd_buffers_);
        }
        popular_->connect(side.partner.exchange(popular_->address()));
    }

private:
    void run(size_t iterations) override { bounce(*popular_, iterations); }

    Seconds timed_run(size_t iterations) override {
        const Seconds elapsed = Case::timed_run(iterations);
        side_.partner.barrier(*popular_);
        return elapsed;
    }

    Buffers crowd_buffers_{kSmall};
    std::unique_ptr<Transport> crowd_transport_;
    std::vector<std::unique_ptr<Endpoint>> crowd_;
    std::unique_ptr<Endpoint> popular_;
};

// From holding a new endpoint's address to holding its answer.
class FirstMessage final : public PingPong {
public:
    using PingPong::PingPong;
    size_t messages_per_iteration() const override { return 1; }

private:
    Seconds timed_run(size_t iterations) override {
        Seconds total{};
        for (size_t i = 0; i < iterations; ++i) {
            const auto fresh = side_.transport.open_endpoint();
            const std::string address = side_.partner.exchange(fresh->address());
            side_.partner.barrier(endpoint_);
            const auto start = Clock::now();
            fresh->connect(address);
            bounce(*fresh, 1);
            total += Clock::now() - start;
            side_.partner.barrier(*fresh);
        }
        return total;
    }
};

// `depth` messages arrive before their receives, which are then posted newest first. Time per message.
class UnexpectedQueue final : public Case {
public:
    UnexpectedQueue(const Side& side, size_t depth) : Case(side, kSmall), depth_(depth) {}
    size_t messages_per_iteration() const override { return depth_; }

private:
    void run(size_t iterations) override {
        for (size_t i = 0; i < iterations; ++i) leading() ? flood() : drain();
        endpoint_.wait();
    }

    void flood() {
        for (size_t i = 0; i < depth_; ++i) endpoint_.send(source_, spare_tag(i));
        send_signal();
        expect_signal();
        endpoint_.wait();
    }

    void drain() {
        expect_signal();
        endpoint_.wait();
        for (size_t i = depth_; i-- > 0;) endpoint_.receive(sink_, spare_tag(i));
        endpoint_.wait();
        send_signal();
    }

    bool data_is_right() const override { return leading() || sink_holds_partners_data(); }

    size_t depth_;
};

class CacheLinePingPong final : public Case {
public:
    CacheLinePingPong(const Side& side, size_t lines) : Case(side, 0), lines_(lines) {}
    size_t messages_per_iteration() const override { return 2; }

private:
    void run(size_t iterations) override { side_.partner.bounce(lines_, iterations); }

    size_t lines_;
};

} // namespace

std::vector<CaseKind> latency_cases() {
    constexpr Figure kLatency = Figure::Latency;
    return {
        {"cache_line", kLatency, Feature::Messages, make_case<CacheLinePingPong>, {1, 2}, false},
        also_on_gpus({"latency", kLatency, Feature::Messages, make_case<PingPong>, powers_of(2, 1)}),
        {"iovec", kLatency, Feature::Messages, make_case<FragmentedPingPong>, {256, 16384, 1 << 20}},
        {"posted", kLatency, Feature::Matching, make_case<BehindPostedReceives>, {0, 1000}, false},
        {"unexpected", kLatency, Feature::Matching, make_case<UnexpectedQueue>, {16, 1000}, false},
        {"idle_peers", kLatency, Feature::ManyPeers, make_case<AmongIdlePeers>, {0, 16, 256}, false},
        {"first_message", kLatency, Feature::Messages, make_case<FirstMessage>, {kSmall}, true, 2},
    };
}

} // namespace ibx::bench
