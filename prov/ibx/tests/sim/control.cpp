#include "sim/control.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "sim/cm_id.h"
#include "sim/completion_queue.h"
#include "sim/queue_pair.h"

namespace ibx::sim {
namespace {

[[noreturn]] void misuse(const char* explanation) {
    std::fprintf(stderr, "simulated adapter: %s\n", explanation);
    std::abort();
}

void note_changed_paths() {
    for (const auto& [number, pair] : every_queue_pair()) pair->note_changed_path();
}

void break_queue_pairs_on(const Adapter& adapter) {
    for (const auto& [number, pair] : every_queue_pair()) {
        if (&pair->adapter() == &adapter) pair->break_down(IBV_EVENT_QP_FATAL);
    }
}

} // namespace

Limits limits_of(Personality personality) {
    if (personality == Personality::iwarp) {
        return {
            .inline_bytes = 48, .sges = 6, .read_sges = 1, .read_depth = 8, .shared_receive_queues = false};
    }
    return {
        .inline_bytes = 220, .sges = 30, .read_sges = 16, .read_depth = 16, .shared_receive_queues = true};
}

Personality personality_from_environment() {
    const char* value = std::getenv("IBX_SIM");
    const std::string_view name = value ? value : "infiniband";
    if (name != "infiniband" && name != "iwarp" && name != "mlx5")
        misuse("IBX_SIM must be infiniband or iwarp, or mlx5 with that model preloaded");
    return name == "iwarp" ? Personality::iwarp : Personality::infiniband;
}

Quirks quirks_from_environment() {
    const char* value = std::getenv("IBX_SIM_QUIRKS");
    if (!value) return {};
    if (std::string_view(value) != "mana") misuse("IBX_SIM_QUIRKS must be mana");
    return {.no_inline = true, .zero_message_size = true, .refuses_relaxed_ordering = true};
}

bool flag_from_environment(const char* name) {
    const char* value = std::getenv(name);
    return value && std::string_view(value) == "1";
}

DatagramFaults datagram_faults_from_environment() {
    const char* value = std::getenv("IBX_SIM_DATAGRAM_FAULTS");
    if (!value) return {};
    char* end = nullptr;
    const double probability = std::strtod(value, &end);
    if (*end != '\0' || probability < 0 || probability > 1)
        misuse("IBX_SIM_DATAGRAM_FAULTS must be from 0 to 1");
    return {probability, probability, probability};
}

void reset(const Config& config) {
    const Call call;
    const LiveObjects live = world().live;
    if (live != LiveObjects{.event_channels = live.event_channels})
        misuse("objects are still alive at reset()");
    if (config.adapters < 0 || config.adapters > kMostAdapters)
        misuse("the number of adapters is out of range");
    world() = {.config = config, .live = live, .random_state = config.seed};
    reset_adapters();
}

std::vector<std::string> take_violations() {
    const Call call;
    return std::exchange(world().violations, {});
}

Counters counters() {
    const Call call;
    return world().counters;
}

uint64_t bytes_through(int adapter) {
    const Call call;
    return adapter_at(adapter).bytes_moved;
}

LiveObjects live_objects() {
    const Call call;
    return world().live;
}

std::vector<QueuePairInfo> queue_pairs() {
    const Call call;
    std::vector<QueuePairInfo> infos;
    for (const auto& [number, pair] : every_queue_pair()) {
        infos.push_back({number, pair->peer_number, pair->adapter().index, pair->state == IBV_QPS_RTS,
                         pair->connector, pair->listener_port, pair->sends_posted - pair->sends_retired,
                         pair->unsignalled_tail, pair->receives().requests.size(), pair->service_level,
                         pair->type_of_service, pair->is_datagram()});
    }
    return infos;
}

void set_stepped(bool stepped) {
    const Call call;
    world().config.stepped = stepped;
}

bool step() {
    const Call call;
    return Actor::step_any();
}

bool settle() {
    const Call call;
    bool moved = false;
    while (Actor::step_any()) moved = true;
    return moved;
}

void on_point(std::function<void(Point)> hook) {
    const Call call;
    world().point_hook = std::move(hook);
}

void on_frame(std::function<void(Frame&)> hook) {
    const Call call;
    world().frame_hook = std::move(hook);
}

void on_datagram(std::function<bool(Frame&)> hook) {
    const Call call;
    world().datagram_hook = std::move(hook);
}

void on_accept(std::function<void(std::vector<std::byte>&)> hook) {
    const Call call;
    world().accept_hook = std::move(hook);
}

void refuse_requests(int adapter, int reason) {
    const Call call;
    world().refusals[adapter] = reason;
}

void fail_call(uint64_t nth, std::string_view name) {
    const Call call;
    world().calls_until_failure = nth;
    world().call_to_fail = name;
    world().failed_call.clear();
}

std::string failed_call() {
    const Call call;
    return world().failed_call;
}

void inject_frame(uint32_t to, std::vector<std::byte> bytes) {
    const Call call;
    const QueuePair* receiver = find_queue_pair(to);
    QueuePair* sender = receiver ? find_queue_pair(receiver->peer_number) : nullptr;
    if (!sender) misuse("inject_frame() needs a connected queue pair");
    sender->on_wire.push_back(std::make_shared<Work>(
        Work{.request = {.opcode = IBV_WR_SEND}, .payload = std::move(bytes), .injected = true}));
    sender->wake();
}

void inject_datagram(uint32_t to, std::vector<std::byte> bytes, uint32_t from) {
    const Call call;
    QueuePair* receiver = find_queue_pair(to);
    if (!receiver || !receiver->is_datagram()) misuse("inject_datagram() needs a UD queue pair");
    const QueuePair* sender = find_queue_pair(from);
    const Adapter& target = receiver->adapter();
    const Adapter& source = sender ? sender->adapter() : target;
    const ibv_ah_attr path = path_between(source, reinterpret_cast<const sockaddr&>(source.ipv4), target,
                                          reinterpret_cast<const sockaddr&>(target.ipv4), 0);
    Datagram datagram = make_datagram(from, source, path, std::move(bytes));
    datagram.forged = true;
    receiver->expect(std::move(datagram), false);
}

void set_datagram_faults(const DatagramFaults& faults) {
    const Call call;
    world().config.datagram_faults = faults;
}

void refuse_queue_pairs(int adapter, bool refuse) {
    const Call call;
    adapter_at(adapter).refuses_queue_pairs = refuse;
}

void set_cable(int adapter, bool connected) {
    const Call call;
    adapter_at(adapter).cable_connected = connected;
    note_changed_paths();
}

void pass_time(std::chrono::nanoseconds span) {
    const Call call;
    World& state = world();
    if (has_timeouts()) {
        for (const auto& [number, pair] : every_queue_pair()) pair->run_retry_timer(span);
    }
    const Span end = state.clock + span;
    while (!state.timers.empty() && state.timers.begin()->first <= end) {
        const auto timer = state.timers.extract(state.timers.begin());
        state.clock = timer.key();
        timer.mapped()();
        while (!state.config.stepped && Actor::step_any()) {
        }
    }
    state.clock = end;
}

std::chrono::nanoseconds time_to_next_timer() {
    const Call call;
    Span soonest = world().timers.empty() ? Span::max() : world().timers.begin()->first - world().clock;
    if (!has_timeouts()) return soonest;
    for (const auto& [number, pair] : every_queue_pair()) soonest = std::min(soonest, pair->time_to_retry());
    return soonest;
}

void hold_teardowns(size_t count) {
    const Call call;
    world().teardowns_may_block = true;
    world().teardowns_to_hold = count;
    world().holding_teardowns = count > 0;
}

size_t held_teardowns() {
    const Call call;
    return world().held_teardowns;
}

void set_port(int adapter, bool up) {
    const Call call;
    adapter_at(adapter).port_up = up;
    adapter_at(adapter).raise(up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    note_changed_paths();
}

void change_lid(int adapter, uint16_t lid, bool with_event) {
    const Call call;
    adapter_at(adapter).assigned_lid = lid;
    if (with_event) adapter_at(adapter).raise(IBV_EVENT_LID_CHANGE);
}

void fail_queue_pair(uint32_t number) {
    const Call call;
    QueuePair* pair = find_queue_pair(number);
    if (!pair) misuse("fail_queue_pair() needs a live queue pair");
    pair->break_down(IBV_EVENT_QP_FATAL);
}

void fail_completion_queue_of(uint32_t queue_pair) {
    const Call call;
    const QueuePair* pair = find_queue_pair(queue_pair);
    if (!pair) misuse("fail_completion_queue_of() needs a live queue pair");
    queue_of(pair->send_cq).lose_entries_and_fail();
}

void fail_completion_queues(int adapter) {
    const Call call;
    fail_completion_queues_of(adapter_at(adapter));
    break_queue_pairs_on(adapter_at(adapter));
}

void remove_adapter(int index) {
    const Call call;
    Adapter& adapter = adapter_at(index);
    if (std::exchange(adapter.removed, true)) return;
    adapter.raise(IBV_EVENT_DEVICE_FATAL);
    for (Context* context : adapter.contexts) context->dead = true;
    note_changed_paths();
    for (const auto& [number, pair] : every_queue_pair()) {
        if (&pair->adapter() == &adapter) pair->set_state(IBV_QPS_ERR);
    }
    for (const auto& [number, id] : every_id()) {
        if (id->verbs == &adapter.cm_context()) id->report(RDMA_CM_EVENT_DEVICE_REMOVAL);
    }
}

void restore_adapter(int index) {
    const Call call;
    Adapter& adapter = adapter_at(index);
    if (std::exchange(adapter.removed, false)) adapter.cm_contexts.emplace_back(adapter);
}

} // namespace ibx::sim

// Takes the place of the verbs link's weak definition. With no threads of the link's own, a run replays
// exactly.
namespace ibx::verbs {

bool teardown_may_block() noexcept {
    const sim::Call call;
    return sim::world().teardowns_may_block;
}

} // namespace ibx::verbs
