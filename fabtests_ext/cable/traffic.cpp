#include "cable/traffic.h"

#include <algorithm>
#include <future>

namespace ibx::test {

Traffic::Traffic(Side& side, Kind kind)
    : side_(side),
      kind_(kind),
      regions_{side.expose(sinks_[0]), side.expose(sinks_[1]), side.expose(counter_)},
      their_sinks_{swap_with_other_host(regions_[0].remote), swap_with_other_host(regions_[1].remote)},
      their_counter_(swap_with_other_host(regions_[2].remote)) {}

void Traffic::run(uint64_t rounds) {
    for (uint64_t count = 0; count < rounds; ++count) step(true);
}

void Traffic::run_until(const char* what, const std::function<bool()>& done) {
    bool held = false;
    wait_until(what, [&] {
        held = held || done();
        return step(held);
    });
}

void Traffic::run_during(const std::function<void()>& action) {
    std::future<void> result = std::async(std::launch::async, action);
    run_until("both hosts have acted", [&] { return result.wait_for(0s) == std::future_status::ready; });
    result.get();
}

void Traffic::report_pause(const char* when) {
    std::printf("host %d: the longest round %s took %ld ms\n", host_number(), when, longest_ / 1ms);
    longest_ = {};
}

bool Traffic::step(bool done) {
    const auto start = Clock::now();
    Bytes& sink = sinks_[round_ % 2];
    fill(source_, seed_of(host_number()));
    if (kind_ == Kind::kWrites) {
        move_writes(their_sinks_[round_ % 2]);
    } else {
        move_messages(sink);
        take_ticket();
    }
    require(is_blank(sinks_[(round_ + 1) % 2]), "nothing of the last round arrives again");
    done = agree(done);
    check_pattern(sink, seed_of(3 - host_number()));
    std::ranges::fill(sink, kBlank);
    ++round_;
    longest_ = std::max(longest_, Clock::now() - start);
    return done;
}

// All have one tag, so a message that is missing, repeated or out of order meets the wrong receive.
void Traffic::move_messages(Buffer sink) {
    std::vector<Operation> operations;
    size_t offset = 0;
    for (const size_t size : kSizes) {
        operations.push_back(side_.receive(sink.subspan(offset, size), 0));
        operations.push_back(side_.send(side_.peer, View(source_).subspan(offset, size), 0));
        offset += size;
    }
    for (const Operation operation : operations) side_.finish(operation);
}

void Traffic::move_writes(Remote target) {
    std::vector<Operation> operations;
    size_t offset = 0;
    for (const size_t size : kSizes) {
        const View bytes = View(source_).subspan(offset, size);
        operations.push_back(side_.write(side_.peer, bytes, target + offset, FI_DELIVERY_COMPLETE));
        offset += size;
    }
    for (const Operation operation : operations) side_.finish(operation);
}

void Traffic::take_ticket() {
    const uint64_t one = 1;
    uint64_t ticket = 0;
    side_.finish(side_.start([&](Operation operation) {
        return fi_fetch_atomic(side_.ep(), &one, 1, nullptr, &ticket, nullptr, side_.peer,
                               their_counter_.address, their_counter_.key, FI_UINT64, FI_SUM, operation);
    }));
    require(ticket == round_, "every atomic takes effect once");
}

// Also tells the other host that this round's writes have landed, and that it may write the next.
bool Traffic::agree(bool done) {
    const uint8_t own = done ? 1 : 0;
    uint8_t other = 0;
    const Operation received = side_.receive({&other, 1}, 0);
    side_.inject(side_.peer, {&own, 1}, 0);
    side_.finish(received);
    require(side_.pending() == 0, "no entry is left over");
    return done && other == 1;
}

} // namespace ibx::test
