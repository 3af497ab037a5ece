#pragma once

#include "link/shm/handshake.h"
#include "link/shm/layout.h"
#include "link/shm/names.h"
#include "link/shm/sealed_memory.h"
#include "rig.h"

namespace ibx::test {

// A connector that is played by hand.
struct Puppet {
    using Kind = shm::Handshake::Kind;

    explicit Puppet(Host& server) : server(server) {}

    void say(Kind kind) const { send_handshake(socket, {.kind = kind, .destination = server.address()}); }

    shm::ReceivedHandshake expect(Kind kind) const {
        server.run_until("a packet", [&] { return readable(socket.fd()); });
        shm::ReceivedHandshake packet = receive_handshake(socket).value();
        require(packet.kind == kind, "the packet is the expected one");
        return packet;
    }

    End& get_accepted() const {
        say(Kind::connect);
        End& end = server.accept();
        expect(Kind::accept);
        return end;
    }

    End& get_memory() {
        End& end = get_accepted();
        say(Kind::invite);
        memory = expect(Kind::memory);
        return end;
    }

    void answer() const { send_handshake(socket, reply, std::array{doorbell.get()}); }

    End& connect() {
        End& end = get_memory();
        answer();
        server.run_until("up", [&] { return end.up; });
        return end;
    }

    shm::Ring& ring_read_by(shm::Side side) const {
        return *shm::Lane::in(memory.segment.data(), side, memory.bulk_bytes).ring;
    }

    Host& server;
    shm::Socket socket = shm::Socket::dial(shm::socket_name(server.address()));
    shm::Handshake reply{.kind = Kind::doorbell, .window = shm::kSlots};
    UniqueFd doorbell = shm::create_sealed("doorbell", shm::Doorbell::kBytes);
    shm::ReceivedHandshake memory{};
};

} // namespace ibx::test
