#include "rig.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "link/shm/names.h"

namespace ibx::test {

ibx::Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string text_of(ibx::Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

bool readable(int fd, int wait_ms) {
    pollfd state{.fd = fd, .events = POLLIN};
    return poll(&state, 1, wait_ms) == 1;
}

void leave_descriptors_with_a_child(Pipe& parent) {
    if (check_system(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) != 0) return;
    parent.sleep_until_readable();
    syscall(SYS_exit, 0);
}

bool End::try_send(size_t size, uint64_t seed) {
    std::byte* frame = connection->reserve(size);
    if (!frame) return false;
    require(reinterpret_cast<uintptr_t>(frame) % 8 == 0, "a frame is aligned");
    fill({reinterpret_cast<uint8_t*>(frame), size}, seed);
    connection->commit({});
    return true;
}

size_t End::send_until_refused(size_t size) {
    size_t sent = 0;
    while (try_send(size, sent)) require(++sent < 10'000, "an unread connection fills up");
    return sent;
}

void End::note(const LinkEvent& event) {
    using Kind = LinkEvent::Kind;
    require(!down, "nothing follows down");
    require(event.kind == Kind::down || up != (event.kind == Kind::up), "up comes first, and once");
    if (event.kind == Kind::frame) {
        const auto* first = reinterpret_cast<const uint8_t*>(event.frame);
        frames.emplace_back(first, first + event.size);
    }
    if (event.kind == Kind::transferred) transferred.push_back(event.transfer);
    writables += event.kind == Kind::writable;
    up |= event.kind == Kind::up;
    down |= event.kind == Kind::down;
}

Host::Host(const Settings& settings)
    : listener(shm_driver().listen(host_address(), settings)),
      link(shm_driver().open({}, settings).open_link()) {}

End& Host::adopt(ConnectionHandle connection) {
    require(connection != nullptr, "somebody listens");
    End& end = ends_.emplace_back();
    connection->owner = &end;
    end.connection = std::move(connection);
    return end;
}

End& Host::dial(const Address& remote) {
    return adopt(link->connect(host_address(), remote, bytes_of("hello")));
}

std::unique_ptr<Request> Host::next_request() {
    std::unique_ptr<Request> request;
    wait_until("a request", [&] { return (request = listener->next()) != nullptr; });
    return request;
}

End& Host::accept() { return adopt(link->accept(next_request(), bytes_of("welcome"))); }

End& Host::answer() {
    End& end = accept();
    run_until("up", [&] { return end.up; });
    return end;
}

End& Host::connect(const Address& remote) {
    End& end = dial(remote);
    run_until("up", [&] { return end.up; });
    return end;
}

size_t Host::poll() {
    const std::span<const LinkEvent> events = link->poll();
    for (const LinkEvent& event : events) static_cast<End*>(event.connection->owner)->note(event);
    return events.size();
}

void Host::poll_steadily() {
    for (int i = 0; i < 20'000; ++i) poll();
}

void Host::step() {
    link->service(now());
    poll();
}

void Host::run_until(const char* what, const std::function<bool()>& done, Where where) {
    const auto step_and_ask = [&] {
        step();
        return done();
    };
    wait_until(what, step_and_ask, where);
}

uint64_t Host::polled_rings() const {
    Statistics statistics;
    link->report(statistics);
    return statistics.find("shm_polled_rings").value_or(UINT64_MAX);
}

void await_up(Host& connector, Host& acceptor, const Ends& ends) {
    connector.run_until("up", [&] {
        acceptor.step();
        return ends.near.up && ends.far.up;
    });
}

Ends join(Host& connector, Host& acceptor) {
    const Ends ends{connector.dial(acceptor.address()), acceptor.accept()};
    await_up(connector, acceptor, ends);
    return ends;
}

size_t shared_resident_bytes() {
    size_t total = 0;
    for (std::ifstream smaps("/proc/self/smaps"); smaps;) {
        std::string word;
        while (smaps >> word && word.find("memfd:ibx-") == std::string::npos) continue;
        while (smaps >> word && word != "Rss:") continue;
        if (size_t kib = 0; smaps >> kib) total += kib * kKiB;
    }
    return total;
}

} // namespace ibx::test
