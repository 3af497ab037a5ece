#pragma once

#include <gtest/gtest.h>

#include "fuzz/scripted_link.h"
#include "protocol/send.h"
#include "session/peer_table.h"

namespace ibx {

// An endpoint whose one link is scripted, for races that no real link stages every time.
class Scripted : public testing::Test {
protected:
    Scripted() { endpoint.transmit_queue = endpoint.receive_queue = &queue; }

    void inject(fi_addr_t to, uint64_t tag) {
        ASSERT_TRUE(post_send(route(endpoint, to), {}, {FI_SEND | FI_TAGGED | FI_INJECT, tag}));
    }

    void come_up() {
        link.deliver(LinkEvent::Kind::up);
        engine.progress();
    }

    void break_off(int error) {
        link.break_off(error);
        engine.progress();
    }

    void hear(const auto& frame) {
        link.deliver(LinkEvent::Kind::frame, std::as_bytes(std::span(&frame, 1)));
        engine.progress();
    }

    template <typename Frame>
    Frame last_said() {
        return FrameReader(link.last_frame()).take<Frame>();
    }

    Engine engine{{{.device = "shm"}, Settings::defaults(), {}, false}};
    fuzz::ScriptedLink& link = *fuzz::ScriptedLink::current;
    const std::shared_ptr<AddressTable> addresses = std::make_shared<AddressTable>();
    CompletionQueue queue{sizeof(CompletionQueue::Entry)};
    Endpoint endpoint{engine, false};
    const Address own_name{AF_INET, {192, 0, 2, 1}, 7};
    const fi_addr_t address = addresses->insert(own_name);
    const fi_addr_t alias = addresses->insert(Address(AF_INET, {192, 0, 2, 2}, 7));
    Peer& peer = first_peer();

private:
    Peer& first_peer() {
        endpoint.addresses = addresses.get();
        return route(endpoint, address);
    }
};

} // namespace ibx
