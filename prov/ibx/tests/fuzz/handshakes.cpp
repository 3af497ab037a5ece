// The protocol's hello, and the two links' handshakes around it.

#include "input.h"
#include "link/rails/wire.h"
#include "link/shm/handshake.h"
#include "link/shm/layout.h"
#include "link/shm/sealed_memory.h"
#include "link/verbs/udcm/message.h"
#include "link/verbs/wire.h"
#include "wire/hello.h"

using namespace ibx;

namespace {

void check_hello(Bytes greeting) {
    Hello hello = Hello::decode(greeting);
    const Credentials secret{.token = Token{1}, .request = hello.id()};
    fuzz::expect(!hello.verify(greeting, secret), "no proof is found by chance");
    const Hello again = Hello::decode(hello.encode());
    fuzz::expect(hello.data.size() <= kMaxConnectionData, "connection data is within its limit");
    fuzz::expect(again.name == hello.name && again.serial == hello.serial && again.data == hello.data,
                 "a hello survives being encoded");
}

void check_verbs(Bytes private_data) {
    const verbs::Handshake handshake(private_data);
    fuzz::expect(handshake.greeting().size() <= kMaxGreeting, "a greeting is within its limit");
    if (!handshake.well_formed()) return;
    handshake.scratch();
    for (const sa_family_t family : {AF_INET, AF_INET6, AF_IB}) {
        const Bytes trailer = handshake.preamble().trailer;
        const std::optional<rails::PortList> list = rails::PortList::decode(trailer, family);
        std::vector<std::byte> again;
        if (list) list->encode(again);
        fuzz::expect(!list || std::ranges::equal(again, trailer), "a list of ports survives being encoded");
    }
    fuzz::expect(!handshake.has_usable_limits() || handshake.window() >= 2, "usable limits are usable");
    check_hello(handshake.greeting());
}

// Chance would seldom find the first bytes, so they are also tried as given here.
void check_datagram(Bytes bytes, Bytes opening = {}) {
    using verbs::udcm::Message;
    std::vector<std::byte> datagram(opening.begin(), opening.end());
    datagram.insert(datagram.end(), bytes.begin(), bytes.end());
    const std::optional<Message> message = Message::decode(datagram);
    fuzz::expect(!message || !Message::is_of_other_version(datagram), "only this version is read");
    if (!message) return;
    std::byte again[Message::kMaxSize];
    const std::optional<Message> copy = Message::decode({again, message->encode(again)});
    fuzz::expect(copy && copy->id == message->id && copy->type == message->type &&
                     copy->source == message->source && copy->handshake.size() == message->handshake.size(),
                 "a message survives being encoded");
    check_verbs({message->handshake.data(), message->handshake.size()});
}

void check_shm(fuzz::Input input) {
    static const UniqueFd doorbell = shm::create_sealed("doorbell", shm::Doorbell::kBytes);
    static const UniqueFd segment = shm::create_sealed("segment", shm::kSegmentBytes);
    static const auto sockets = shm::Socket::pair();

    const auto choice = input.take<uint8_t>();
    const int fds[] = {(choice & 1 ? doorbell : segment).get(), (choice & 2 ? doorbell : segment).get()};
    sockets.first.send(input.rest(), std::span(fds, choice / 4 % 3));
    const auto handshake = shm::receive_handshake(sockets.second);
    fuzz::expect(handshake && handshake->greeting.size() <= kMaxGreeting, "a greeting is within its limit");
    fuzz::expect(handshake->kind == shm::Handshake::Kind::reject || handshake->group < shm::Doorbell::kGroups,
                 "a doorbell group exists");
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const fuzz::Input input(data, size);
    fuzz::parse_or_refuse([&] { check_hello(input.rest()); });
    fuzz::parse_or_refuse([&] { check_verbs(input.rest()); });
    constexpr uint8_t kReject[] = {'c', 'm', 1, 5, 0, 27};
    fuzz::parse_or_refuse([&] { check_datagram(input.rest()); });
    fuzz::parse_or_refuse([&] { check_datagram(input.rest(), std::as_bytes(std::span(kReject))); });
    fuzz::parse_or_refuse([&] { check_shm(input); });
    return 0;
}
