// Two ranks that wait for each other for ever: rank 0 sends tag 0xbad, and rank 1 waits for 0x600d.
// Prints their process ids once that is so, and ends when its standard input does.
#include <poll.h>
#include <unistd.h>

#include <cstdio>

#include "harness/harness.h"

using namespace ibx::test;

int main() {
    constexpr uint64_t kSent = 0xbad, kAwaited = 0x600d;
    start_nursery();
    Child receiver([](Pipe& sender) {
        Node node;
        Bytes buffer(kMiB);
        node.receive(buffer, kAwaited);
        sender.send(node.name());
        node.await_arrival(kSent);
        sender.notify();
        sender.await();
    });
    Node node;
    const Bytes message(kMiB);
    node.send(node.insert(receiver.receive<Address>()), message, kSent);
    receiver.await();
    std::printf("%d %d\n", getpid(), receiver.pid());
    std::fflush(stdout);
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    while (poll(&input, 1, 1) == 0) progress();
    receiver.kill();
}
