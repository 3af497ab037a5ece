// What ibx_proxyd reads from its clients.

#include "input.h"
#include "link/proxy/wire.h"

using namespace ibx;
using proxy::Order;
using proxy::Record;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const Bytes bytes = fuzz::Input(data, size).rest();
    fuzz::parse_or_refuse([&] {
        const Order order = Order::parse(bytes);
        fuzz::expect(order.greeting.bytes().size() == order.greeting.size &&
                         order.device.text().size() == order.device.size,
                     "an order's fields are whole");
        fuzz::expect(order.kind != Order::Kind::connect ||
                         (decode(order.local).valid() && decode(order.remote).valid()),
                     "a connect has its addresses");
    });
    fuzz::parse_or_refuse([&] {
        constexpr size_t kMaxFrame = 100;
        const Record request = Record::parse_request(bytes, kMaxFrame);
        fuzz::expect(request.length <= kMaxFrame && sizeof request + request.length == size,
                     "a request fills its entry");
    });
    return 0;
}
