// Drives shm links directly, as the protocol would.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "harness/child.h"
#include "harness/pattern.h"
#include "harness/wait.h"
#include "link/device.h"

namespace ibx::test {

ibx::Bytes bytes_of(std::string_view text);
std::string text_of(ibx::Bytes bytes);
bool readable(int fd, int wait_ms = 0);

// Starts a process that runs no fork handler, and keeps its copies open until `parent` speaks or closes.
void leave_descriptors_with_a_child(Pipe& parent);

// A connection, with all that its link has said about it.
struct End {
    bool try_send(size_t size, uint64_t seed);
    size_t send_until_refused(size_t size); // seeded 0, 1, 2 and so on
    void note(const LinkEvent& event);

    ConnectionHandle connection;
    std::deque<Bytes> frames;
    std::vector<Transfer*> transferred;
    size_t writables = 0;
    bool up = false;
    bool down = false;
};

class Host {
public:
    explicit Host(const Settings& settings = Settings::defaults());

    Address address() const { return listener->address(); }
    End& adopt(ConnectionHandle connection);
    End& dial(const Address& remote);
    std::unique_ptr<Request> next_request();
    End& accept();
    End& answer();                       // waits for `up`, so the connector must be running
    End& connect(const Address& remote); // waits for `up`

    size_t poll();
    void step();          // serves and polls once
    void poll_steadily(); // long enough for every connection to be parked or unparked as it deserves
    void run_until(const char* what, const std::function<bool()>& done, Where where = {});
    uint64_t polled_rings() const;

    std::unique_ptr<Listener> listener;
    std::unique_ptr<Link> link;

private:
    std::deque<End> ends_;
};

struct Ends {
    End& near;
    End& far;
};
void await_up(Host& connector, Host& acceptor, const Ends& ends);
Ends join(Host& connector, Host& acceptor);

// Of all rings and doorbells, once for each mapping.
size_t shared_resident_bytes();

} // namespace ibx::test
