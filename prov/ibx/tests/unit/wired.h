#pragma once

#include <deque>
#include <vector>

#include "link/datagram/receiver.h"
#include "link/datagram/sender.h"

// A datagram sender and a receiver with the network between them. Its user decides what becomes of each
// datagram. The unit tests and the fuzz target share it.
namespace ibx::datagram {

class Wired {
public:
    using Buffer = std::vector<std::byte>;

    static constexpr size_t kLongestFrame = 3000;

    struct Datagram {
        Header header;
        Buffer payload;
    };

    explicit Wired(uint32_t first_number = 0)
        : sender(chunks_, kSmallestMtu, {first_number, first_number}),
          receiver(chunks_, kLongestFrame, {first_number, first_number}) {}

    // False if the sender has no room.
    bool send(size_t size, bool confirm = false) {
        if (!sender.has_room()) return false;
        Buffer& frame = sent.emplace_back(size);
        for (size_t at = 0; at < size; ++at) frame[at] = std::byte(at * 7 + sent.size());
        std::ranges::copy(frame, sender.reserve(size));
        sender.commit(PacketType::data, confirm);
        transmit();
        return true;
    }
    void probe() { outward.push_back({{.stamp = sender.stamp_probe(), .type = PacketType::probe}}); }

    // Each datagram that arrives is answered with a report.
    void arrive(const Datagram& datagram) {
        if (is_sequenced(datagram.header.type)) {
            Receiver::Frame frame;
            for (auto outcome = receiver.take(datagram.header, datagram.payload, frame);
                 outcome <= Receiver::Outcome::taken; outcome = receiver.take_due(frame)) {
                if (outcome == Receiver::Outcome::frame)
                    received.emplace_back(frame.bytes.begin(), frame.bytes.end());
                if (!receiver.has_due()) break;
            }
            chunks_.free_spent();
        } else {
            receiver.note_stamp(datagram.header.stamp);
        }
        const Report report = receiver.report();
        const Bytes bytes = std::as_bytes(std::span(&report, 1));
        back.push_back({{.ack = receiver.expected(), .type = PacketType::report, .window = window},
                        {bytes.begin(), bytes.end()}});
    }
    void answer(const Datagram& datagram) {
        if (!sender.is_plausible(datagram.header)) return;
        confirmed += sender.on_ack(datagram.header);
        if (datagram.header.type == PacketType::report)
            sender.on_report(datagram.header.ack, load<Report>(datagram.payload.data()));
        transmit();
    }

    static Datagram take(std::deque<Datagram>& from, size_t place = 0) {
        Datagram datagram = std::move(from[place]);
        from.erase(from.begin() + place);
        return datagram;
    }
    // From here on the network is perfect.
    void finish() {
        for (probe(); !outward.empty() || !back.empty();) {
            while (!outward.empty()) arrive(take(outward));
            while (!back.empty()) answer(take(back));
            if (outward.empty() && !sender.is_drained()) probe();
        }
    }

private:
    void transmit() {
        while (sender.may_send()) {
            const Sender::Packet packet = sender.next();
            resends += packet.is_resent;
            outward.push_back({{.sequence = packet.sequence, .stamp = packet.stamp, .type = packet.type},
                               {packet.payload.begin(), packet.payload.end()}});
        }
    }

    Chunks chunks_;

public:
    Sender sender;
    Receiver receiver;
    std::deque<Datagram> outward, back;
    std::vector<Buffer> sent, received;
    uint8_t window = kMostInFlight; // the receiver's
    size_t resends = 0;
    size_t confirmed = 0;
};

} // namespace ibx::datagram
