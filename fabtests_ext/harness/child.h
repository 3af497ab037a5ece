// Other processes to talk to, stop and kill.
#pragma once

#include "harness/check.h"

#include <sys/types.h>

#include <type_traits>

namespace ibx::test {

// One end of a side channel between two processes. Receiving drives progress while it waits.
class Pipe {
public:
    explicit Pipe(Fd socket = Fd()) : socket_(std::move(socket)) {}

    template <class Value>
    void send(const Value& value) {
        static_assert(std::is_trivially_copyable_v<Value>);
        write(&value, sizeof value);
    }
    template <class Value>
    Value receive(Where where = {}) {
        Value value;
        read(&value, sizeof value, where);
        return value;
    }
    void notify() { send('!'); }
    void await(Where where = {}) { receive<char>(where); }

    // Sleeps until there is something to receive, making no libfabric call.
    void sleep_until_readable(Where where = {});
    [[nodiscard]] bool readable() const;

    void write(const void* bytes, size_t size);
    void read(void* bytes, size_t size, Where where = {});

protected:
    Fd socket_;
};

// A process that runs body(Pipe&) with the present environment and stderr. It is forked from a copy of the
// program made before any test ran, so it inherits no libfabric object and the body must capture by value.
// The destructor kills it.
class Child : public Pipe {
public:
    template <class Body>
    explicit Child(Body body) {
        static_assert(std::is_trivially_copyable_v<Body>);
        start([](void* copy, Pipe& parent) { (*static_cast<Body*>(copy))(parent); }, &body, sizeof body);
    }
    Child(const Child&) = delete;
    ~Child() { kill(); }

    void kill();
    void stop();
    void resume();
    // Waits for the body to return, and fails if it threw or one of its expectations failed.
    void join(Where where = {});
    [[nodiscard]] pid_t pid() const { return pid_; }

    using Entry = void (*)(void* body, Pipe& parent);

private:
    void start(Entry entry, const void* body, size_t size);

    pid_t pid_ = 0;
};

// Waits, driving progress, for a process to end. Returns its exit status, or 128 plus the fatal signal.
int wait_for_exit(pid_t pid, Where where = {});

// Makes the copy that children are forked from. The harness's main() calls it.
void start_nursery();

} // namespace ibx::test
