#include "harness/pair.h"

#include "harness/environment.h"

#include <rdma/fi_cm.h>

namespace ibx::test {
namespace {

Event read_error(fid_eq* eq) {
    fi_eq_err_entry entry{};
    check(fi_eq_readerr(eq, &entry, 0));
    require(entry.err > 0, "an error event holds a positive code");
    const auto* data = static_cast<const uint8_t*>(entry.err_data);
    return {.error = entry.err, .source = entry.fid, .data = Bytes(data, data + entry.err_data_size)};
}

std::unique_ptr<Node> open_partner(Node& first, const Options& options) {
    // Only if it differs, since threads that open pairs at once must not change the environment.
    std::optional<Setting> link;
    if (peer_link(true) != variable("FI_IBX_LINK")) link.emplace("FI_IBX_LINK", peer_link(true).c_str());
    if (options.type == FI_EP_RDM) return std::make_unique<Node>(options);
    Listener listener(options);
    return connect(first, listener, listener.name());
}

} // namespace

Event next_event(fid_eq* eq, Where where) {
    alignas(fi_eq_cm_entry) uint8_t bytes[sizeof(fi_eq_cm_entry) + 256]{};
    uint32_t type = 0;
    const long size = retry([&] { return fi_eq_read(eq, &type, bytes, sizeof bytes, 0); }, where);
    if (size == -FI_EAVAIL) return read_error(eq);
    require(size_t(check(size, where)) >= sizeof(fi_eq_cm_entry), "the event is a whole entry", where);
    const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(bytes);
    return {.type = type,
            .source = entry->fid,
            .info = Info(type == FI_CONNREQ ? entry->info : nullptr),
            .data = Bytes(bytes + sizeof(fi_eq_cm_entry), bytes + size)};
}

Event expect_event(fid_eq* eq, uint32_t type, Where where) {
    Event event = next_event(eq, where);
    check(-event.error, where);
    if (event.type != type) fail(std::string("unexpected ") + fi_tostr(&event.type, FI_TYPE_EQ_EVENT), where);
    return event;
}

Listener::Listener(const Options& options) : Listener(options, first_info(hints_for(options).get())) {}

Listener::Listener(const Options& options, Info info)
    : options(options), domain(std::make_shared<Domain>(std::move(info))) {
    fi_eq_attr attributes{.wait_obj = options.wait == FI_WAIT_FD ? FI_WAIT_FD : FI_WAIT_UNSPEC};
    check(fi_eq_open(domain->fabric.get(), &attributes, out(eq), nullptr));
    check(fi_passive_ep(domain->fabric.get(), domain->info.get(), out(pep), nullptr));
    check(fi_pep_bind(pep.get(), &eq->fid, 0));
    check(fi_listen(pep.get()));
}

std::unique_ptr<Node> Listener::endpoint_for(const Event& request) const {
    return std::make_unique<Node>(domain, options, request.info.get());
}

std::unique_ptr<Node> Listener::accept() {
    auto server = endpoint_for(expect_event(eq.get(), FI_CONNREQ));
    check(fi_accept(server->ep(), nullptr, 0));
    expect_event(server->eq.get(), FI_CONNECTED);
    return server;
}

void connect(Node& client, const Address& address) {
    check(fi_connect(client.ep(), &address.storage, nullptr, 0));
    expect_event(client.eq.get(), FI_CONNECTED);
}

std::unique_ptr<Node> connect(Node& client, Listener& listener, const Address& address) {
    check(fi_connect(client.ep(), &address.storage, nullptr, 0));
    auto server = listener.accept();
    expect_event(client.eq.get(), FI_CONNECTED);
    return server;
}

Pair::Pair(const Options& for_a, const Options& for_b)
    : first_(std::make_unique<Node>(for_a)), second_(open_partner(*first_, for_b)), a(*first_), b(*second_) {
    if (for_a.type != FI_EP_RDM) return;
    to_a = b.insert(a.name());
    to_b = a.insert(b.name());
}

void Pair::warm_up() {
    exchange(a, to_b, b, 8);
    exchange(b, to_a, a, 8);
}

uint64_t total(const Pair& pair, const char* statistic) {
    return pair.a.statistic(statistic) + pair.b.statistic(statistic);
}

} // namespace ibx::test
