// Both ends of a datagram connection. The network loses, repeats and reorders as it likes, and in half of the
// runs the peer also sends what it likes.

#include "../unit/wired.h"
#include "input.h"

using namespace ibx;
using namespace ibx::datagram;

namespace {

void deliver(Wired& path, bool is_outward, const Wired::Datagram& datagram) {
    if (!is_well_formed(datagram.header, datagram.payload.size())) return;
    if (is_outward) return path.arrive(datagram);
    path.answer(datagram);
}

// Its numbers lie near the true ones, or nearly all would be outside the window.
Wired::Datagram forge(fuzz::Input& input, const Wired& path) {
    Wired::Datagram datagram{{.sequence = path.receiver.expected() + input.take<int8_t>(),
                              .ack = path.sender.acked() + input.take<int8_t>(),
                              .stamp = input.take<uint32_t>(),
                              .type = PacketType(input.take<uint8_t>() % 9),
                              .window = input.take<uint8_t>()}};
    const bool is_report = datagram.header.type == PacketType::report;
    datagram.payload.resize(is_report ? sizeof(Report) : input.take<uint8_t>() * 16);
    std::ranges::copy(input.take_bytes(is_report ? sizeof(Report) : 0), datagram.payload.begin());
    return datagram;
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    fuzz::Input input(data, size);
    const bool is_honest = input.take<uint8_t>() % 2;
    Wired path(UINT32_MAX - input.take<uint8_t>());
    while (!input.empty()) {
        const auto choice = input.take<uint8_t>();
        const bool is_outward = choice & 1;
        const int action = choice / 2 % 8;
        auto& queue = is_outward ? path.outward : path.back;
        if (action == 0) path.send(input.take<uint16_t>() % (Wired::kLongestFrame + 1));
        if (action == 1) path.probe();
        if (action == 2 && !is_honest) deliver(path, is_outward, forge(input, path));
        if (action < 3 || queue.empty()) continue;
        const Wired::Datagram datagram = Wired::take(queue, choice / 16 % queue.size());
        if (action == 3) queue.push_back(datagram);
        if (action != 4) deliver(path, is_outward, datagram);
    }
    for (const Wired::Buffer& frame : path.received)
        fuzz::expect(frame.size() <= Wired::kLongestFrame, "no frame is longer than agreed");
    if (!is_honest) return 0;
    path.finish();
    fuzz::expect(path.received == path.sent, "each frame arrives once, whole and in order");
    return 0;
}
