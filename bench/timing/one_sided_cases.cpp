// The leader works on the follower's memory. The follower only polls.
#include "timing/case.h"

namespace ibx::bench {
namespace {

enum class Depth { One, Window };

class OneSided : public Case {
public:
    OneSided(const Side& side, size_t size, Depth depth)
        : Case(side, size), window_(depth == Depth::One ? 1 : window_for(size)) {
        endpoint_.attach(side.partner.exchange(endpoint_.expose()));
    }

    size_t messages_per_iteration() const override { return window_; }

protected:
    virtual bool try_start() = 0;
    virtual void end_window() {}

    size_t offset_of(const void* place) const { return side_.buffers.offset_of(place); }

private:
    void run(size_t windows) override {
        for (size_t window = 0; window < windows; ++window) {
            for (size_t i = 0; i < window_; ++i) endpoint_.progress_until([&] { return try_start(); });
            end_window();
            endpoint_.wait();
        }
    }

    Seconds timed_run(size_t windows) override {
        const Seconds elapsed = leading() ? Case::timed_run(windows) : Seconds();
        leading() ? send_signal() : expect_signal();
        endpoint_.wait();
        return elapsed;
    }

    size_t window_;
};

class Write final : public OneSided {
public:
    using OneSided::OneSided;

private:
    bool try_start() override { return endpoint_.try_write(source_, offset_of(sink_.data())); }
    void end_window() override { endpoint_.flush(); }
    bool data_is_right() const override { return leading() || sink_holds_partners_data(); }
};

class Read final : public OneSided {
public:
    using OneSided::OneSided;

private:
    bool try_start() override { return endpoint_.try_read(sink_, offset_of(source_.data())); }
    bool data_is_right() const override { return !leading() || sink_holds_partners_data(); }
};

class FetchAdd final : public OneSided {
public:
    FetchAdd(const Side& side, size_t size) : OneSided(side, size, Depth::One), words_(side.buffers.words()) {
        words_.counter = 0;
    }

private:
    bool try_start() override {
        const bool started =
            endpoint_.try_fetch_add(words_.addend, words_.previous, offset_of(&words_.counter));
        additions_ += started ? 1 : 0;
        return started;
    }

    bool data_is_right() const override { return !leading() || words_.previous == additions_ - 1; }

    Buffers::Words& words_;
    uint64_t additions_ = 0;
};

} // namespace

std::vector<CaseKind> one_sided_cases() {
    const std::vector<size_t> small = {8, 4096};
    const std::vector<size_t> all = {8, 4096, 65536, 1 << 20};
    return {
        {"write_latency", Figure::Latency, Feature::Rma, make_case<Write, Depth::One>, small},
        {"read_latency", Figure::Latency, Feature::Rma, make_case<Read, Depth::One>, small},
        {"write_bandwidth", Figure::Bandwidth, Feature::Rma, make_case<Write, Depth::Window>, all},
        {"read_bandwidth", Figure::Bandwidth, Feature::Rma, make_case<Read, Depth::Window>, all},
        {"fetch_add", Figure::Latency, Feature::Atomics, make_case<FetchAdd>, {8}},
    };
}

} // namespace ibx::bench
