// The leader runs Google Benchmark, and tells the follower each step it takes.
#include "timing/timing.h"

#include <benchmark/benchmark.h>

#include <iostream>
#include <sstream>

#include "timing/case.h"
#include "transport/cuda.h"

namespace ibx::bench {
namespace {

struct Step {
    size_t kind;
    size_t argument;
    size_t iterations;
};

constexpr Step kStop{0, 0, 0};

std::vector<CaseKind> all_cases(Memory memory) {
    std::vector<CaseKind> all;
    for (const auto& family : {latency_cases(), stream_cases(), one_sided_cases()}) {
        all.insert(all.end(), family.begin(), family.end());
    }
    if (memory != Memory::Host) std::erase_if(all, [](const CaseKind& kind) { return !kind.suits_gpus; });
    return all;
}

// One process's half of the pair. A case stays set up while Google Benchmark looks for its iteration count.
class Player {
public:
    Player(const Options& options, Partner& partner, const std::vector<CaseKind>& kinds)
        : kinds_(kinds),
          buffers_(options.max_size),
          mirror_(buffers_.all(), options.transport.memory),
          transport_(open_transport(options.transport, mirror_.of(buffers_.all()))),
          endpoint_(transport_->open_endpoint()),
          side_{partner, options.transport, buffers_, mirror_, *transport_, *endpoint_} {
        endpoint_->connect(partner.exchange(endpoint_->address()));
        partner.barrier(*endpoint_);
    }

    bool supports(const CaseKind& kind) const { return transport_->supports(kind.needs); }
    const Case& current() const { return *current_; }

    std::optional<Timing> play(const Step& step) {
        if (!current_ || step.kind != last_.kind || step.argument != last_.argument) {
            end_case();
            current_ = kinds_[step.kind].make(side_, step.argument);
            last_ = step;
            if (!current_->run_and_check(1)) return std::nullopt;
        }
        return current_->run_and_check(step.iterations);
    }

    void end_case() {
        if (!current_) return;
        current_->finish();
        side_.partner.barrier(*endpoint_);
        current_.reset();
    }

private:
    const std::vector<CaseKind>& kinds_;
    Buffers buffers_;
    Mirror mirror_;
    std::unique_ptr<Transport> transport_;
    std::unique_ptr<Endpoint> endpoint_;
    Side side_;
    std::unique_ptr<Case> current_;
    Step last_ = kStop;
};

// Opens the transport with the first step, so that listing the cases needs none.
class Match {
public:
    explicit Match(const Options& options) : options_(options), partner_(options.cpus) {}

    int run() {
        if (options_.transport.memory == Memory::Cuda) gpus_ = ", " + use_gpu(partner_.leading());
        return partner_.leading() ? lead() : follow();
    }

private:
    int lead() {
        benchmark::AddCustomContext("library", library_version() + gpus_);
        register_cases();
        const bool matched = options_.serve ? serve() : benchmark::RunSpecifiedBenchmarks() > 0;
        partner_.send(pack(kStop));
        close();
        return partner_.follower_succeeded() && matched && !corrupted_ ? 0 : 1;
    }

    int follow() {
        while (true) {
            const auto step = unpack<Step>(partner_.receive());
            if (step.iterations == 0) break;
            if (player().supports(kinds_[step.kind])) player().play(step);
        }
        close();
        return 0;
    }

    void register_cases() {
        for (size_t index = 0; index < kinds_.size(); ++index) {
            const CaseKind& kind = kinds_[index];
            for (const size_t argument : kind.arguments) {
                if (kind.arguments_are_sizes && argument > options_.max_size) continue;
                const std::string name = std::string(kind.name) + "/" + std::to_string(argument);
                auto* entry = benchmark::RegisterBenchmark(name.c_str(), [=, this](benchmark::State& state) {
                    measure(state, {index, argument, static_cast<size_t>(state.max_iterations)});
                });
                entry->UseManualTime()->Unit(benchmark::kMicrosecond);
                if (kind.fixed_iterations > 0) entry->Iterations(kind.fixed_iterations);
            }
        }
    }

    void measure(benchmark::State& state, const Step& step) {
        const CaseKind& kind = kinds_[step.kind];
        partner_.send(pack(step));
        if (!player().supports(kind)) return state.SkipWithError("unsupported");

        while (state.KeepRunningBatch(state.max_iterations)) {
            const auto timing = player().play(step);
            if (!timing) {
                corrupted_ = true;
                return state.SkipWithError("wrong data arrived");
            }
            state.SetIterationTime(timing->elapsed.count());
            const Case& played = player().current();
            const auto messages = static_cast<double>(step.iterations * played.messages_per_iteration());
            report(state, kind.figure, messages / timing->elapsed.count(), played.message_size());
            if (options_.serve) {
                state.counters["distance_before"] = timing->distance_before.count();
                state.counters["distance_after"] = timing->distance_after.count();
            }
        }
    }

    static void report(benchmark::State& state, Figure figure, double per_second, size_t size) {
        if (figure == Figure::Latency) state.counters["us"] = 1e6 / per_second;
        if (figure == Figure::Rate) state.counters["M/s"] = per_second / 1e6;
        if (figure == Figure::Bandwidth)
            state.counters["GB/s"] = per_second * static_cast<double>(size) / 1e9;
    }

    // Lets a driver interleave several programs without paying for their start each time.
    static bool serve() {
        for (std::string filter; std::getline(std::cin, filter);) {
            std::ostringstream json;
            benchmark::JSONReporter reporter;
            reporter.SetOutputStream(&json);
            if (benchmark::RunSpecifiedBenchmarks(&reporter, filter) == 0) return false;
            std::string line = json.str();
            std::erase(line, '\n');
            std::cout << line << std::endl;
        }
        return true;
    }

    Player& player() {
        if (!player_) player_.emplace(options_, partner_, kinds_);
        return *player_;
    }

    void close() {
        if (player_) player_->end_case();
        player_.reset();
    }

    const Options& options_;
    const std::vector<CaseKind> kinds_ = all_cases(options_.transport.memory);
    Partner partner_;
    std::optional<Player> player_;
    std::string gpus_;
    bool corrupted_ = false;
};

} // namespace

int time_cases(const Options& options) { return Match(options).run(); }

} // namespace ibx::bench
