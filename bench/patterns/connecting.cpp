// Making and ending many connections. Both ends are in this process, so both are measured.
#include <rdma/fi_cm.h>

#include "patterns/pattern.h"
#include "patterns/rig.h"

namespace ibx::growth {
namespace {

constexpr Options kConnected{.type = FI_EP_MSG, .caps = FI_MSG | FI_TAGGED, .cq_size = 64};

void greet(const Node& sender, fi_addr_t to, const Node& receiver) {
    check(fi_trecv(receiver.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
    check(fi_tinject(sender.ep(), nullptr, 0, to, 0));
    collect(receiver, sender, 1);
}

// Each spoke is opened, and dials the hub.
void dial_hub(size_t count, bool own_domains) {
    Node hub(kTagged);
    const Address name = hub.name();
    const auto shared = open_domain();
    Nodes spokes;
    measure(
        [&] {
            for (size_t i = 0; i < count; ++i) {
                Node& spoke = add_node(
                    spokes,
                    own_domains ? std::make_shared<Domain>(Info(fi_dupinfo(shared->info.get()))) : shared);
                greet(spoke, spoke.insert(name), hub);
            }
        },
        "connect");
    require(hub.statistic("connections") == count && hub.statistic("peers") == count,
            "each has a connection");
    require_traffic(hub);
    measure(
        [&] {
            for (; !spokes.empty(); spokes.pop_front()) check(try_close(spokes.front().endpoint));
            await_peers(hub, 0);
        },
        "close");
}

void dial_spokes(size_t count) {
    Node hub(kTagged);
    const auto domain = open_domain();
    Nodes spokes;
    for (size_t i = 0; i < count; ++i) hub.insert(add_node(spokes, domain).name());
    measure(
        [&] {
            for (fi_addr_t to = 0; to < count; ++to) {
                const fi_msg_tagged empty{.addr = to};
                check(fi_tsendmsg(hub.ep(), &empty, FI_COMPLETION | FI_DELIVERY_COMPLETE));
            }
            collect(hub, spokes[0], count);
        },
        "connect");
    require(hub.statistic("connections") == count, "each has a connection");
    require_traffic(hub);
    for (const Node& spoke : spokes) {
        check(fi_trecv(spoke.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
        collect(spoke, hub, 1);
    }
    measure(
        [&] {
            check(try_close(hub.endpoint));
            for (const Node& spoke : spokes) await_peers(spoke, 0);
        },
        "close");
}

class Connections {
public:
    void dial() {
        check(fi_connect(add_node(clients_, domain_, kConnected).ep(), &name_.storage, nullptr, 0));
    }

    void take_request() { requests_.emplace_back(await_event(listener_.eq.get(), FI_CONNREQ)); }

    void accept_requests() {
        for (const Info& request : std::exchange(requests_, {}))
            check(
                fi_accept(add_node(servers_, listener_.domain, kConnected, request.get()).ep(), nullptr, 0));
        for (; connected_ < servers_.size(); ++connected_) {
            await_event(servers_[connected_].eq.get(), FI_CONNECTED);
            await_event(clients_[connected_].eq.get(), FI_CONNECTED);
        }
    }

    // Requests need not arrive in the order of dialling, so any client may be a server's peer.
    void require_all_work() {
        for (const Node& client : clients_) check(fi_tinject(client.ep(), nullptr, 0, 0, 0));
        for (const Node& server : servers_) {
            check(fi_trecv(server.ep(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr));
            collect(server, clients_[0], 1);
        }
        require_traffic(servers_.back());
    }

    void close() {
        for (; !clients_.empty(); clients_.pop_front()) check(try_close(clients_.front().endpoint));
        for (; !servers_.empty(); servers_.pop_front()) {
            await_event(servers_.front().eq.get(), FI_SHUTDOWN);
            check(try_close(servers_.front().endpoint));
        }
    }

private:
    // Gives the event's fi_info, which only a request has.
    fi_info* await_event(fid_eq* eq, uint32_t expected) const {
        alignas(fi_eq_cm_entry) uint8_t entry[sizeof(fi_eq_cm_entry)]{};
        uint32_t type = 0;
        long result = 0;
        await("an event arrives", [&] {
            if (!clients_.empty()) poll(clients_.front());
            if (!servers_.empty()) poll(servers_.front());
            return (result = fi_eq_read(eq, &type, entry, sizeof entry, 0)) != -FI_EAGAIN;
        });
        check(result);
        require(type == expected, "the event is the expected one");
        return reinterpret_cast<fi_eq_cm_entry*>(entry)->info;
    }

    Listener listener_{kConnected};
    Address name_ = listener_.name();
    std::shared_ptr<Domain> domain_ = open_domain(kConnected);
    Nodes clients_;
    Nodes servers_;
    std::vector<Info> requests_;
    size_t connected_ = 0;
};

// `batch` requests are pending before the first of them is accepted.
void connect_in_batches(size_t count, size_t batch) {
    Connections connections;
    measure(
        [&] {
            for (size_t done = 0; done < count; done += batch) {
                for (size_t i = 0; i < batch; ++i) connections.dial();
                for (size_t i = 0; i < batch; ++i) connections.take_request();
                connections.accept_requests();
            }
        },
        "connect");
    connections.require_all_work();
    measure([&] { connections.close(); }, "close");
}

} // namespace

void add_connecting(Patterns& patterns) {
    patterns.insert(
        patterns.end(),
        {{"FI_EP_RDM: N endpoints of a domain to one", Pattern::endpoints,
          [](size_t count) { dial_hub(count, false); }, true},
         {"FI_EP_RDM: one endpoint to N at once", Pattern::endpoints, dial_spokes, true},
         {"FI_EP_RDM: N domains to one", Pattern::domains, [](size_t count) { dial_hub(count, true); }, true},
         {"FI_EP_MSG: one by one", Pattern::endpoints, [](size_t count) { connect_in_batches(count, 1); },
          true},
         {"FI_EP_MSG: all requests pending at once", Pattern::endpoints,
          [](size_t count) { connect_in_batches(count, count); }, true}});
}

} // namespace ibx::growth
