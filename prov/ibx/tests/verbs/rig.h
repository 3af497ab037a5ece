// Drives verbs links directly, as the protocol would.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "link/device.h"
#include "memory/registration_cache.h"

namespace ibx::verbs_test {

using Data = std::vector<std::byte>;

Data pattern(size_t size, uint64_t seed);
Bytes bytes_of(std::string_view text);
std::string text_of(Bytes bytes);
bool is_readable(int fd);
Port first_port();
Settings with_window(size_t credits);

// One side of a connection, and the events that it has had.
struct End {
    void adopt(ConnectionHandle handle);
    Connection* operator->() const { return connection.get(); }
    bool try_send(Bytes frame, FrameFlags flags = {}) const;
    void note(const LinkEvent& event);

    ConnectionHandle connection;
    bool up = false;
    bool down = false;
    std::vector<Data> frames;
    std::vector<Data> notices;
    std::vector<Transfer*> finished;
    size_t confirmed = 0;
    size_t writable = 0;
};

struct Host {
    explicit Host(const Settings& host_settings = Settings::from_environment(),
                  Port host_port = first_port());

    void poll() const; // until a batch is empty
    void turn() const; // service, then poll
    uint64_t count(std::string_view name) const;
    Address address() const { return port.addresses.at(0); }
    bool is_iwarp() const { return port.transport == "iWARP"; }
    bool is_strict() const { return is_iwarp() || settings.receive_buffers == ReceiveBuffers::strict; }

    Settings settings;
    Port port;
    Device device;
    std::unique_ptr<Link> link;
    Duration clock_ahead{};
};

// Two hosts, of which `b` listens.
struct Network {
    explicit Network(const Settings& settings = Settings::from_environment()) : Network(settings, settings) {}
    Network(const Settings& for_a, const Settings& for_b, const Port& port_of_b = first_port());

    // Each throws if it takes too long.
    void run_until(const std::function<bool()>& done) const;
    std::unique_ptr<Request> await_request() const;
    void dial(End& from, std::string_view greeting = "hello") const;
    void connect(End& from, End& to) const;
    void send(End& from, Bytes frame, FrameFlags flags = {}) const;
    void drain(End& end) const;

    Host a;
    Host b;
    std::unique_ptr<Listener> listener;
};

// `left` is on host a, and dialled `right`.
struct Pair : Network {
    explicit Pair(const Settings& settings = Settings::from_environment()) : Pair(settings, settings) {}
    Pair(const Settings& for_a, const Settings& for_b, const Port& port_of_b = first_port());

    void run(Transfer& transfer);

    End left;
    End right;
};

// Memory in pieces, each with a registration of its own unless there is no host.
class Pieces {
public:
    Pieces(const Host* host, const std::vector<size_t>& sizes, Access access, uint64_t seed);

    Data joined() const;
    uint8_t describe(Fragment* fragments, bool remote) const;

private:
    std::vector<Data> pieces_;
    std::vector<Registration> registrations_;
};

// A transfer from host a, with its memory on both sides.
struct Job {
    Job(const Network& network, Transfer::Direction direction, const std::vector<size_t>& local_sizes,
        const std::vector<size_t>& remote_sizes, bool bounced = false);

    bool arrived() const { return local.joined() == source && remote.joined() == source; }

    Pieces local;
    Pieces remote;
    Data source;
    Transfer transfer{};
};

constexpr auto kRead = Transfer::Direction::read;
constexpr auto kWrite = Transfer::Direction::write;

// How much host a's counts have grown.
class Meter {
public:
    explicit Meter(const Host& host) : host_(host) { host.link->report(before_); }
    uint64_t operator()(std::string_view name) const {
        return host_.count(name) - before_.find(name).value();
    }

private:
    const Host& host_;
    Statistics before_;
};

// Random frames both ways and random transfers from the left, all checked.
void exchange_at_random(Pair& pair, uint64_t seed, size_t frames, const std::function<void()>& between = {});

} // namespace ibx::verbs_test
