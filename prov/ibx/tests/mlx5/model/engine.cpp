#include "mlx5/model/engine.h"

#include <csignal>

namespace ibx::mlx5_model {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kFirstNumber = 0xab0000; // so that a QP's number fills its 24 bits
constexpr auto kBusyFor = 300us;
constexpr auto kShortestPause = 20us;
constexpr auto kLongestPause = 1ms;

Engine* running = nullptr;

// The pauses grow with the silence, so that an idle adapter costs little.
void watch(Engine& engine) {
    using Clock = std::chrono::steady_clock;
    for (Clock::time_point last_work = Clock::now();;) {
        if (const Lock lock; engine.run()) last_work = Clock::now();
        const Clock::duration silence = Clock::now() - last_work;
        if (silence < kBusyFor) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(
                std::clamp<Clock::duration>(silence / 16, kShortestPause, kLongestPause));
        }
    }
}

} // namespace

Engine::Engine() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(watch, std::ref(*this)).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// A receive that was posted before a send must be there for it, so sends are noted first and taken last.
bool Engine::run() {
    bool worked = false;
    for (Qp* qp : qps) qp->note_doorbell();
    for (Srq* srq : srqs) worked |= srq->take_receives();
    for (Qp* qp : qps) worked |= qp->take_receives();
    for (Qp* qp : qps) worked |= qp->take_sends();
    for (Cq* cq : cqs) worked |= cq->write_entries();
    return worked;
}

void Engine::forget() { running = nullptr; }

Engine& engine() {
    [[maybe_unused]] static const bool configured = [] {
        sim::Config config{.personality = sim::Personality::infiniband};
        config.limits.inline_bytes = kLargestWqe;
        config.limits.queue_entries = kLongestQueue;
        config.limits.datagrams = false;
        sim::reset(config);
        sim::world().last_number = kFirstNumber;
        sim::on_frame([](sim::Frame& frame) { Qp::numbered(frame.to).scatter_inline(frame.bytes); });
        return true;
    }();
    if (!running) running = new Engine;
    return *running;
}

} // namespace ibx::mlx5_model
