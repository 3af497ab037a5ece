#include "rig.h"

#include <poll.h>
#include <sched.h>

#include <cstring>
#include <deque>
#include <random>

#include "link/verbs/verbs_link.h"
#include "support/failure.h"

namespace ibx::verbs_test {
namespace {

constexpr Duration kPatience = std::chrono::seconds(60);

std::vector<size_t> random_split(size_t size, std::mt19937_64& random) {
    std::vector<size_t> sizes;
    for (size_t left = random() % kMaxFragments; left > 0 && size > 1; --left) {
        sizes.push_back(1 + random() % (size / 2));
        size -= sizes.back();
    }
    sizes.push_back(size);
    return sizes;
}

void start_random_job(Pair& pair, std::deque<Job>& jobs, std::mt19937_64& random) {
    const bool bounced = random() % 2;
    const size_t size = 1 + random() % (random() % 2 ? 64 : bounced ? kMaxBouncedTransfer : 20000);
    const Transfer::Direction direction = random() % 2 ? kRead : kWrite;
    const std::vector<size_t> local = random_split(size, random);
    Transfer& transfer =
        jobs.emplace_back(pair, direction, local, random_split(size, random), bounced).transfer;
    transfer.visible = random() % 3 == 0;
    transfer.quiet = random() % 3 == 0;
    transfer.more = random() % 3 == 0;
    pair.left->start(transfer);
}

// Sends only when the link has said that it is worth trying, so a lost `writable` event shows as a hang.
struct Stream {
    void send_some(std::mt19937_64& random, size_t total) {
        for (size_t burst = random() % 40; burst > 0 && sent.size() < total && refusals == end.writable;
             --burst) {
            const Data frame = pattern(random() % (random() % 4 ? 64 : end->traits.max_frame + 1), random());
            const bool confirm = end->traits.confirmation == Confirmation::on_request && random() % 8 == 0;
            if (end.try_send(frame, {.more = random() % 2 == 0, .confirm = confirm})) {
                sent.push_back(frame);
                confirms += confirm;
            } else {
                ++refusals;
            }
        }
    }

    End& end;
    size_t refusals = end.writable;
    size_t confirms = 0;
    std::vector<Data> sent;
};

} // namespace

Data pattern(size_t size, uint64_t seed) {
    Data data(size + sizeof seed);
    for (size_t at = 0; at < size; at += sizeof seed) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        std::memcpy(&data[at], &seed, sizeof seed);
    }
    data.resize(size);
    return data;
}

Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

bool is_readable(int fd) {
    pollfd watched{.fd = fd, .events = POLLIN};
    return poll(&watched, 1, 0) == 1;
}

Port first_port() {
    for (Port& port : verbs_driver().ports(Settings::defaults())) {
        if (port.up && !port.addresses.empty()) return std::move(port);
    }
    fail(FI_ENODEV, "no RDMA port is up; run this through scripts/on-verbs");
}

Settings with_window(size_t credits) {
    Settings settings = Settings::from_environment();
    settings.credits = credits;
    return settings;
}

void End::adopt(ConnectionHandle handle) {
    connection = std::move(handle);
    connection->owner = this;
}

bool End::try_send(Bytes frame, FrameFlags flags) const {
    std::byte* room = connection->reserve(frame.size());
    if (!room) return false;
    EXPECT_EQ(reinterpret_cast<uintptr_t>(room) % 8, 0U);
    std::copy(frame.begin(), frame.end(), room);
    connection->commit(flags);
    return true;
}

void End::note(const LinkEvent& event) {
    using enum LinkEvent::Kind;
    EXPECT_FALSE(this->down) << "an event came after `down`";
    if (event.kind != down) {
        EXPECT_EQ(this->up, event.kind != up) << "`up` must come first, and once";
    }
    this->up |= event.kind == up;
    this->down |= event.kind == down;
    this->writable += event.kind == writable;
    if (event.kind == frame) frames.emplace_back(event.frame, event.frame + event.size);
    if (event.kind == notice) notices.emplace_back(event.frame, event.frame + event.size);
    if (event.kind == transferred) finished.push_back(event.transfer);
    if (event.kind == confirmed) this->confirmed += event.size;
}

// The link beneath the rails, whose connections end with their queue pairs.
struct LoneLink : verbs::Frontend, verbs::VerbsLink {
    LoneLink(std::shared_ptr<verbs::Adapter> adapter, const Settings& settings)
        : VerbsLink(std::move(adapter), settings, *this) {}
};

static Device open_one_port(const Port& port, const Settings& settings) {
    const auto adapter = std::make_shared<verbs::Adapter>(port, settings);
    return {{.kind = LinkKind::verbs},
            [=] { return std::make_unique<LoneLink>(adapter, settings); },
            &adapter->cache()};
}

Host::Host(const Settings& host_settings, Port host_port)
    : settings(host_settings),
      port(std::move(host_port)),
      device(open_one_port(port, settings)),
      link(device.open_link()) {}

void Host::poll() const {
    for (auto events = link->poll(); !events.empty(); events = link->poll()) {
        for (const LinkEvent& event : events) static_cast<End*>(event.connection->owner)->note(event);
    }
}

void Host::turn() const {
    link->service(now() + clock_ahead);
    poll();
}

uint64_t Host::count(std::string_view name) const {
    Statistics statistics;
    link->report(statistics);
    return statistics.find(name).value();
}

Network::Network(const Settings& for_a, const Settings& for_b, const Port& port_of_b)
    : a(for_a), b(for_b, port_of_b), listener(verbs_driver().listen(b.address(), for_b)) {}

void Network::run_until(const std::function<bool()>& done) const {
    for (const TimePoint deadline = now() + kPatience; !done(); sched_yield()) {
        if (now() > deadline) throw std::runtime_error("the links made no progress");
        a.turn();
        b.turn();
    }
}

std::unique_ptr<Request> Network::await_request() const {
    std::unique_ptr<Request> request;
    run_until([&] { return bool(request = listener->next()); });
    return request;
}

void Network::dial(End& from, std::string_view greeting) const {
    from.adopt(a.link->connect(a.address(), listener->address(), bytes_of(greeting)));
}

void Network::connect(End& from, End& to) const {
    dial(from);
    to.adopt(b.link->accept(await_request(), bytes_of("welcome")));
    run_until([&] { return from.up && to.up; });
    drain(from);
    b.turn();
}

void Network::send(End& from, Bytes frame, FrameFlags flags) const {
    run_until([&] { return from.try_send(frame, flags); });
}

void Network::drain(End& end) const {
    run_until([&] { return end->drained(); });
}

Pair::Pair(const Settings& for_a, const Settings& for_b, const Port& port_of_b)
    : Network(for_a, for_b, port_of_b) {
    connect(left, right);
}

void Pair::run(Transfer& transfer) {
    const size_t before = left.finished.size();
    left->start(transfer);
    run_until([&] { return left.finished.size() > before; });
    EXPECT_EQ(left.finished.back(), &transfer);
}

Pieces::Pieces(const Host* host, const std::vector<size_t>& sizes, Access access, uint64_t seed) {
    for (const size_t size : sizes) {
        Data& piece = pieces_.emplace_back(pattern(size, seed + pieces_.size()));
        registrations_.push_back(host ? host->device.cache->register_exactly(piece.data(), size, access)
                                      : Registration());
        if (host && !registrations_.back()) fail(FI_ENOMEM, "registering test memory");
    }
}

Data Pieces::joined() const {
    Data all;
    for (const Data& piece : pieces_) all.insert(all.end(), piece.begin(), piece.end());
    return all;
}

uint8_t Pieces::describe(Fragment* fragments, bool remote) const {
    for (size_t index = 0; index < pieces_.size(); ++index) {
        const AdapterKeys keys = registrations_[index].keys();
        fragments[index] = {reinterpret_cast<uintptr_t>(pieces_[index].data()), pieces_[index].size(),
                            remote ? keys.remote : keys.local};
    }
    return pieces_.size();
}

Job::Job(const Network& network, Transfer::Direction direction, const std::vector<size_t>& local_sizes,
         const std::vector<size_t>& remote_sizes, bool bounced)
    : local(bounced ? nullptr : &network.a, local_sizes,
            direction == kRead ? Access::local_write : Access::none, 100),
      remote(&network.b, remote_sizes, direction == kRead ? Access::remote_read : Access::remote_write, 200),
      source(direction == kRead ? remote.joined() : local.joined()) {
    transfer.direction = direction;
    transfer.bounced = bounced;
    transfer.local_count = local.describe(transfer.local, false);
    transfer.remote_count = remote.describe(transfer.remote, true);
}

void exchange_at_random(Pair& pair, uint64_t seed, size_t frames, const std::function<void()>& between) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937_64 random(seed);
    std::deque<Job> jobs;
    Stream forth{pair.left};
    Stream back{pair.right};
    pair.run_until([&] {
        forth.send_some(random, frames);
        for (size_t burst = random() % 4; burst > 0 && jobs.size() < frames / 8; --burst) {
            start_random_job(pair, jobs, random);
        }
        back.send_some(random, frames);
        if (between) between();
        return pair.left.down || pair.right.down ||
               (pair.right.frames.size() == frames && pair.left.frames.size() == frames &&
                pair.left.finished.size() == jobs.size() && pair.left.confirmed == forth.confirms &&
                pair.right.confirmed == back.confirms);
    });
    EXPECT_EQ(pair.left->fault.reason + pair.right->fault.reason, "");
    EXPECT_TRUE(pair.right.frames == forth.sent);
    EXPECT_TRUE(pair.left.frames == back.sent);
    pair.run_until([&] {
        if (between) between();
        return pair.left->drained();
    });
    pair.left.connection.reset();
    for (size_t index = 0; index < pair.left.finished.size(); ++index) {
        EXPECT_EQ(pair.left.finished[index], &jobs[index].transfer);
        EXPECT_EQ(jobs[index].transfer.error, 0);
        EXPECT_TRUE(jobs[index].arrived()) << "transfer " << index;
    }
}

} // namespace ibx::verbs_test
