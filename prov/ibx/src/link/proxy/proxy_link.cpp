#include "link/proxy/proxy_link.h"

#include <sys/epoll.h>

#include <list>

#include "link/proxy/daemon_socket.h"
#include "link/shm/shm_link.h"
#include "support/failure.h"

namespace ibx::proxy {
namespace {

using Kind = LinkEvent::Kind;

// An eager stream is as fast as a granted one, so this only bounds what an unexpected message costs.
constexpr size_t kEagerLimit = 64 << 10;

// One of the rings' events makes at most two.
class Events {
public:
    void clear() { count_ = 0; }
    void add(Connection& connection, Kind kind, Bytes frame = {}) {
        events_[count_++] = {&connection, {frame.data()}, static_cast<uint32_t>(frame.size()), kind};
    }
    bool full() const { return count_ == events_.size(); }
    std::span<const LinkEvent> all() const { return {events_.data(), count_}; }

private:
    std::array<LinkEvent, 2 * shm::Batch::kMostEvents> events_;
    size_t count_ = 0;
};

// What the connections of one link share.
struct Commons {
    explicit Commons(const Settings& link_settings)
        : settings(link_settings), rings(settings, LinkKind::proxy) {
        service_set.add(rings.service_fd());
    }

    const Settings settings;
    shm::ShmLink rings;
    FdSet service_set;       // with the sockets that await a reply
    bool has_chores = false; // a connection has closed, or has failed before it had rings
};

class ProxyConnection final : public Connection {
public:
    ProxyConnection(Commons& link, shm::Socket ordered, const Address& local, const Address& remote)
        : link_(link), awaiting_reply_(std::move(ordered)), local_(local), remote_(remote) {
        link_.service_set.add(awaiting_reply_.fd(), this);
        traits = {.kind = LinkKind::proxy, .confirmation = Confirmation::never, .eager_limit = kEagerLimit};
    }

    std::byte* reserve(size_t size) noexcept override {
        std::byte* frame = reserve_request(Record::Type::frame, size);
        refused_ |= !frame;
        return frame;
    }

    void commit(FrameFlags flags) noexcept override {
        rings_->commit(flags);
        unflushed_ = true;
    }

    void start(Transfer&) noexcept override {} // its traits offer none

    bool drained() noexcept override {
        if (unflushed_ && reserve_request(Record::Type::flush, 0)) {
            rings_->commit({});
            unflushed_ = false;
            ++flushes_out_;
        }
        return down_ || (!unflushed_ && flushes_out_ == 0);
    }

    void close() noexcept override {
        stop_awaiting_reply();
        rings_.reset();
        owner = nullptr;
        closed_ = link_.has_chores = true;
    }

    Bytes greeting() const override { return greeting_.bytes(); }
    Address local_address() const override { return local_; }
    std::string describe() const override {
        return rings_ ? concat("daemon_room=", room_, " ", rings_->describe()) : "state=ordered";
    }

    bool closed() const { return closed_; }

    void hear_reply() noexcept try {
        shm::Socket socket = stop_awaiting_reply();
        await_reply(socket, link_.settings);
        rings_ = link_.rings.connect_over(std::move(socket), local_, remote_, {});
        rings_->owner = this;
    } catch (const std::exception& caught) {
        set_fault(code_of(caught), caught.what());
        link_.has_chores = true;
        link_.rings.wake();
    }

    void report_fault(Events& events) noexcept {
        if (fault.code != 0 && !std::exchange(down_, true)) events.add(*this, Kind::down);
    }

    void translate(const LinkEvent& event, Events& events) noexcept try {
        if (down_) return;
        if (event.kind == Kind::frame) on_record({event.frame, event.size}, events);
        if (event.kind == Kind::down) on_rings_down();
        if (refused_ && room_ > 0) {
            refused_ = false;
            events.add(*this, Kind::writable);
        }
    } catch (const std::exception& caught) {
        set_fault(code_of(caught), caught.what());
        report_fault(events);
    }

private:
    shm::Socket stop_awaiting_reply() noexcept {
        if (awaiting_reply_) link_.service_set.remove(awaiting_reply_.fd());
        return std::move(awaiting_reply_);
    }

    std::byte* reserve_request(Record::Type type, size_t size) {
        std::byte* entry = room_ > 0 ? rings_->reserve(sizeof(Record) + size) : nullptr;
        if (!entry) return nullptr;
        --room_;
        const Record record{.type = type, .length = static_cast<uint32_t>(size)};
        std::memcpy(entry, &record, sizeof record);
        return entry + sizeof record;
    }

    void on_record(Bytes entry, Events& events) {
        const auto record = read_exactly<Record>(entry.first(std::min(entry.size(), sizeof(Record))));
        const Bytes body = entry.subspan(sizeof record);
        room_ += record.completed;
        switch (record.type) {
            case Record::Type::frame:
                return events.add(*this, Kind::frame, body);
            case Record::Type::flushed:
                --flushes_out_;
                return;
            case Record::Type::completion:
                return;
            case Record::Type::up:
                return come_up(read_exactly<Up>(body), events);
            case Record::Type::down: {
                const auto end = read_exactly<Down>(body);
                greeting_ = end.greeting;
                fail(end.error ? end.error : EPROTO, end.reason.text());
            }
            default:
                malformed("a record is unknown");
        }
    }

    void come_up(const Up& up, Events& events) {
        if (up.stream_frame < kMinFrame || up.stream_frame > up.max_frame ||
            up.max_frame > rings_->traits.max_frame - sizeof(Record)) {
            malformed("the largest frame is impossible");
        }
        traits.max_frame = up.max_frame;
        traits.stream_frame = up.stream_frame;
        greeting_ = up.greeting;
        local_ = decode(up.local);
        room_ = kWindow;
        events.add(*this, Kind::up);
    }

    // The daemon says why a peer's connection ended before it closes the rings, so this is its own doing.
    [[noreturn]] void on_rings_down() const {
        fail(FI_ECONNABORTED, daemon_name(link_.settings),
             " has gone or has dropped the connection; see its log");
    }

    void set_fault(int code, std::string_view reason) noexcept {
        room_ = 0;
        fault.set(code, reason);
    }

    Commons& link_;
    shm::Socket awaiting_reply_;
    ConnectionHandle rings_; // once the daemon has granted the order
    unsigned room_ = 0;      // in the daemon, for requests
    unsigned flushes_out_ = 0;
    bool refused_ = false;
    bool unflushed_ = false;
    bool down_ = false;
    bool closed_ = false;
    Greeting greeting_;
    Address local_;
    Address remote_;
};

class ProxyLink final : public Link {
public:
    ProxyLink(const Port& port, const Settings& settings)
        : device_(port.device), port_number_(port.number), commons_(settings) {}

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        return relay(dial_daemon(commons_.settings), Order::Kind::connect, local, remote, greeting);
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        return relay(std::move(static_cast<ProxyRequest&>(*request).socket), Order::Kind::accept,
                     request->local_address(), request->remote_address(), greeting);
    }

    std::span<const LinkEvent> poll() noexcept override {
        events_.clear();
        if (commons_.has_chores) [[unlikely]]
            do_chores();
        // An empty batch must mean that nothing is waiting, also after one that held only completions.
        while (events_.all().empty()) {
            const std::span<const LinkEvent> batch = commons_.rings.poll();
            if (batch.empty()) break;
            for (const LinkEvent& event : batch)
                static_cast<ProxyConnection*>(event.connection->owner)->translate(event, events_);
        }
        return events_.all();
    }

    void arm() noexcept override { commons_.rings.arm(); }
    int wake_fd() const override { return commons_.rings.wake_fd(); }

    TimePoint service(TimePoint now) noexcept override {
        std::array<epoll_event, 64> ready;
        const int count = epoll_wait(service_fd(), ready.data(), ready.size(), 0);
        for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
            if (event.data.ptr) static_cast<ProxyConnection*>(event.data.ptr)->hear_reply();
        }
        return commons_.rings.service(now);
    }

    int service_fd() const override { return commons_.service_set.fd(); }
    void report(Statistics&) const override {}

private:
    ConnectionHandle relay(shm::Socket socket, Order::Kind kind, const Address& local, const Address& remote,
                           Bytes greeting) {
        const Order order{.kind = kind,
                          .port_number = port_number_,
                          .device = device_,
                          .local = shm::encode(local),
                          .remote = shm::encode(remote),
                          .greeting = Greeting(greeting)};
        send_order(socket, order);
        return ConnectionHandle(&connections_.emplace_back(commons_, std::move(socket), local, remote));
    }

    [[gnu::noinline]] void do_chores() noexcept {
        connections_.remove_if([](const ProxyConnection& each) { return each.closed(); });
        for (ProxyConnection& connection : connections_) {
            if (events_.full()) return;
            connection.report_fault(events_);
        }
        commons_.has_chores = false;
    }

    const DeviceName device_;
    const uint8_t port_number_;
    Commons commons_;
    std::list<ProxyConnection> connections_;
    Events events_;
};

} // namespace

std::unique_ptr<Link> open_proxy_link(const Port& port, const Settings& settings) {
    return std::make_unique<ProxyLink>(port, settings);
}

} // namespace ibx::proxy
