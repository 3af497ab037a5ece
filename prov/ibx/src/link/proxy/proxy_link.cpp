#include "link/proxy/proxy_link.h"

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
    std::span<const LinkEvent> all() const { return {events_.data(), count_}; }

private:
    std::array<LinkEvent, 2 * shm::ShmLink::kMostEvents> events_;
    size_t count_ = 0;
};

class ProxyConnection final : public Connection {
public:
    ProxyConnection(ConnectionHandle rings, const Address& local, const Settings& settings, bool& any_closed)
        : rings_(std::move(rings)), local_(local), settings_(settings), any_closed_(any_closed) {
        rings_->owner = this;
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
        rings_.reset();
        owner = nullptr;
        any_closed_ = true;
    }

    Bytes greeting() const override { return greeting_.bytes(); }
    Address local_address() const override { return local_; }
    std::string describe() const override { return concat("daemon_room=", room_, " ", rings_->describe()); }

    bool closed() const { return !rings_; }

    void translate(const LinkEvent& event, Events& events) noexcept try {
        if (down_) return;
        if (event.kind == Kind::frame) on_record({event.frame, event.size}, events);
        if (event.kind == Kind::down) on_rings_down();
        if (refused_ && room_ > 0 && !down_) {
            refused_ = false;
            events.add(*this, Kind::writable);
        }
    } catch (const std::exception& caught) {
        go_down(code_of(caught), caught.what(), events);
    }

private:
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
                return go_down(end.error, end.reason.text(), events);
            }
            default:
                malformed("a record is unknown");
        }
    }

    void come_up(const Up& up, Events& events) {
        if (up.max_frame < kMinFrame || up.max_frame > rings_->traits.max_frame - sizeof(Record)) {
            malformed("the largest frame is impossible");
        }
        traits.max_frame = traits.stream_frame = up.max_frame;
        greeting_ = up.greeting;
        local_ = decode(up.local);
        room_ = kWindow;
        events.add(*this, Kind::up);
    }

    // The daemon says why a peer's connection ended before it closes the rings, so this is its own doing.
    [[noreturn]] void on_rings_down() const {
        if (rings_->greeting().size() == sizeof(Refusal)) {
            const auto refusal = read_exactly<Refusal>(rings_->greeting());
            fail(refusal.error, daemon_name(settings_), " refused: ", quote(refusal.reason.text()));
        }
        fail(FI_ECONNABORTED, daemon_name(settings_), " has gone or has dropped the connection; see its log");
    }

    void go_down(int code, std::string_view reason, Events& events) noexcept {
        down_ = true;
        room_ = 0;
        fault.code = code;
        try {
            fault.reason = reason;
        } catch (const std::bad_alloc&) {
            fault.reason.clear();
        }
        events.add(*this, Kind::down);
    }

    ConnectionHandle rings_;
    unsigned room_ = 0; // in the daemon, for requests
    unsigned flushes_out_ = 0;
    bool refused_ = false;
    bool unflushed_ = false;
    bool down_ = false;
    Greeting greeting_;
    Address local_;
    const Settings& settings_;
    bool& any_closed_;
};

class ProxyLink final : public Link {
public:
    ProxyLink(const Port& port, const Settings& settings)
        : device_(port.device),
          port_number_(port.number),
          settings_(settings),
          rings_(settings, LinkKind::proxy) {}

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        return relay(dial_daemon(settings_), Order::Kind::connect, local, remote, greeting);
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        return relay(std::move(static_cast<ProxyRequest&>(*request).socket), Order::Kind::accept,
                     request->local_address(), request->remote_address(), greeting);
    }

    std::span<const LinkEvent> poll() noexcept override {
        if (std::exchange(any_closed_, false))
            connections_.remove_if([](const auto& each) { return each.closed(); });
        events_.clear();
        // An empty batch must mean that nothing is waiting, also after one that held only completions.
        while (events_.all().empty()) {
            const std::span<const LinkEvent> batch = rings_.poll();
            if (batch.empty()) break;
            for (const LinkEvent& event : batch)
                static_cast<ProxyConnection*>(event.connection->owner)->translate(event, events_);
        }
        return events_.all();
    }

    void arm() noexcept override { rings_.arm(); }
    int wake_fd() const override { return rings_.wake_fd(); }
    TimePoint service(TimePoint now) noexcept override { return rings_.service(now); }
    int service_fd() const override { return rings_.service_fd(); }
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
        send_order(socket, order, settings_);
        ConnectionHandle rings = rings_.connect_over(std::move(socket), local, remote, {});
        return ConnectionHandle(&connections_.emplace_back(std::move(rings), local, settings_, any_closed_));
    }

    const Field<62> device_;
    const uint8_t port_number_;
    const Settings settings_;
    shm::ShmLink rings_;
    std::list<ProxyConnection> connections_;
    bool any_closed_ = false;
    Events events_;
};

} // namespace

std::unique_ptr<Link> open_proxy_link(const Port& port, const Settings& settings) {
    return std::make_unique<ProxyLink>(port, settings);
}

} // namespace ibx::proxy
