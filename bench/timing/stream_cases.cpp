// Cases with a window of messages in flight. Receives are always posted before their messages are sent.
#include "timing/case.h"

namespace ibx::bench {
namespace {

class Stream : public Case {
public:
    Stream(const Side& side, size_t size) : Case(side, size), window_(window_for(size)) {}

protected:
    void send_window() {
        for (size_t i = 0; i < window_; ++i) endpoint_.send(source_, kDataTag);
    }

    void post_window() {
        for (size_t i = 0; i < window_; ++i) endpoint_.receive(sink_, kDataTag);
    }

    size_t window_;
};

// The receiver signals each window it has posted, and once more when all has arrived.
// With one window ahead the pipe drains every time, as in the OSU benchmarks; with two it stays full.
class OneWay final : public Stream {
public:
    OneWay(const Side& side, size_t size, size_t windows_ahead) : Stream(side, size), ahead_(windows_ahead) {}
    size_t messages_per_iteration() const override { return window_; }

private:
    void run(size_t windows) override { leading() ? produce(windows) : consume(windows); }

    void produce(size_t windows) {
        size_t expected = 0;
        for (size_t window = 0; window <= windows; ++window) {
            for (; expected <= std::min(windows, window + ahead_); ++expected) expect_signal();
            endpoint_.wait(expected - window - 1);
            if (window < windows) send_window();
        }
    }

    void consume(size_t windows) {
        for (size_t window = 0; window < windows; ++window) {
            endpoint_.wait((ahead_ - 1) * window_);
            post_window();
            send_signal();
        }
        endpoint_.wait();
        send_signal();
        endpoint_.wait();
    }

    bool data_is_right() const override { return leading() || sink_holds_partners_data(); }

    size_t ahead_;
};

class TwoWay final : public Stream {
public:
    using Stream::Stream;
    size_t messages_per_iteration() const override { return 2 * window_; }

private:
    void run(size_t windows) override {
        post_window();
        for (size_t left = windows; left-- > 0;) {
            left > 0 ? post_window() : expect_signal();
            send_window();
            endpoint_.wait(left > 0 ? window_ : 1);
        }
        send_signal();
        endpoint_.wait();
    }
};

} // namespace

std::vector<CaseKind> stream_cases() {
    return {
        {"rate", Figure::Rate, Feature::Messages, make_case<OneWay, 2>, {8, 64, 512}},
        also_on_gpus(
            {"bandwidth", Figure::Bandwidth, Feature::Messages, make_case<OneWay, 1>, powers_of(2, 1)}),
        {"two_way", Figure::Bandwidth, Feature::Messages, make_case<TwoWay>, powers_of(4, 1)},
    };
}

} // namespace ibx::bench
