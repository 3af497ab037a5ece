#include "link/proxy/proxy_link.h"

#include "link/proxy/daemon_socket.h"
#include "link/shm/shm_link.h"
#include "support/failure.h"

namespace ibx::proxy {
namespace {

using Kind = LinkEvent::Kind;

// Eager is as fast as rendezvous here, since both stream frames. So this only bounds what an unexpected
// message costs.
constexpr size_t kEagerLimit = 64 << 10;

// So that the daemon's backlog of 4,096 holds the orders of all the 256 processes that it serves by default.
constexpr size_t kMostOrdersOut = 16;

// The batch of one poll. Each event of the shm link becomes at most two.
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

class ProxyConnection;
struct Owned;

// What the connections of one link share.
struct Resources {
    explicit Resources(const Settings& link_settings)
        : settings(link_settings), rings(settings, LinkKind::proxy) {
        service_set.add(rings.service_fd());
    }

    const Settings settings;
    shm::ShmLink rings;
    FdSet service_set; // with the sockets that await a reply
    List<ProxyConnection, Owned> open;
    List<ProxyConnection, Owned> closed; // the next poll frees them
    List<ProxyConnection> to_order;      // they wait for a turn, or for room in the daemon's backlog
    List<ProxyConnection> failed;        // failed before they had rings, so poll() reports them
    size_t orders_out = 0;
};

class ProxyConnection final : public Connection, public Hook<>, public Hook<Owned> {
public:
    ProxyConnection(Resources& link, const Order& order, std::unique_ptr<Request> request)
        : link_(link), order_(order), request_(std::move(request)), local_(decode(order.local)) {
        traits = {.kind = LinkKind::proxy, .confirmation = Confirmation::never, .eager_limit = kEagerLimit};
        link.open.push_back(*this);
    }

    std::byte* reserve(size_t size) noexcept override {
        std::byte* frame = reserve_request(Record::Type::frame, size);
        writable_owed_ |= !frame;
        return frame;
    }

    void commit(FrameFlags flags) noexcept override {
        rings_->commit(flags);
        unflushed_ = true;
    }

    void start(Transfer&) noexcept override {} // never called: the traits declare no transfers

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
        request_.reset();
        Hook<>::unlink();
        link_.closed.move_to_back(*this);
    }

    Bytes greeting() const override { return greeting_.bytes(); }
    Address local_address() const override { return local_; }
    std::string describe() const override {
        return rings_ ? concat("daemon_room=", room_, " ", rings_->describe()) : "state=ordered";
    }

    // False if it has to wait, at the front of `to_order`.
    bool order() noexcept try {
        awaiting_reply_ = place_order(order_, link_.settings);
        if (!awaiting_reply_) {
            link_.to_order.push_front(*this);
            return false;
        }
        ++link_.orders_out;
        link_.service_set.add(awaiting_reply_.fd(), this);
        return true;
    } catch (const std::exception& caught) {
        fail_without_rings(caught);
        return true;
    }

    void receive_reply() noexcept try {
        Reply reply;
        if (!take_packet(awaiting_reply_, writable_bytes_of(reply), link_.settings)) return;
        shm::Socket socket = stop_awaiting_reply();
        if (!is_granted(reply, link_.settings)) return link_.to_order.push_back(*this);
        if (request_) static_cast<ProxyRequest&>(*request_).listening.reset();
        rings_ = link_.rings.connect_over(std::move(socket), local_, decode(order_.remote), {});
        rings_->owner = this;
    } catch (const std::exception& caught) {
        fail_without_rings(caught);
    }

    void report_fault(Events& events) noexcept {
        if (fault.code != 0 && !std::exchange(down_, true)) events.add(*this, Kind::down);
    }

    void translate(const LinkEvent& event, Events& events) noexcept try {
        if (down_) return;
        if (event.kind == Kind::frame) on_record({event.frame, event.size}, events);
        if (event.kind == Kind::down) on_rings_down();
        if (writable_owed_ && room_ > 0) {
            writable_owed_ = false;
            events.add(*this, Kind::writable);
        }
    } catch (const std::exception& caught) {
        set_fault(code_of(caught), caught.what());
        report_fault(events);
    }

private:
    void fail_without_rings(const std::exception& cause) noexcept {
        stop_awaiting_reply();
        set_fault(code_of(cause), cause.what());
        link_.failed.push_back(*this);
        link_.rings.wake();
    }

    shm::Socket stop_awaiting_reply() noexcept {
        if (!awaiting_reply_) return {};
        --link_.orders_out;
        link_.service_set.remove(awaiting_reply_.fd());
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
        const auto record = read_prefix<Record>(entry);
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
                return on_up(read_exactly<Up>(body), events);
            case Record::Type::down: {
                const auto end = read_exactly<Down>(body);
                greeting_ = end.greeting;
                fail(end.error ? end.error : EPROTO, end.reason.text());
            }
            default:
                malformed("a record is unknown");
        }
    }

    void on_up(const Up& up, Events& events) {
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

    // When a peer's connection ends, the daemon sends a `down` record before it closes the rings. So rings
    // that close without one mean that the daemon has gone or has dropped this client.
    [[noreturn]] void on_rings_down() const {
        const Fault& cause = rings_->fault;
        if (cause.code != FI_ECONNRESET && cause.code != FI_ECONNREFUSED) fail(cause.code, cause.reason);
        fail(FI_ECONNABORTED, daemon_name(link_.settings),
             " has gone or has dropped the connection; see its log");
    }

    void set_fault(int code, std::string_view reason) noexcept {
        room_ = 0;
        fault.set(code, reason);
    }

    Resources& link_;
    const Order order_;
    std::unique_ptr<Request> request_; // which the order accepts
    shm::Socket awaiting_reply_;
    ConnectionHandle rings_; // once the daemon has granted the order
    unsigned room_ = 0;      // how many more requests the daemon takes
    unsigned flushes_out_ = 0;
    bool writable_owed_ = false;
    bool unflushed_ = false;
    bool down_ = false;
    Greeting greeting_;
    Address local_;
};

class ProxyLink final : public Link {
public:
    ProxyLink(const Port& port, const Settings& settings)
        : device_(port.device), port_number_(port.number), shared_(settings) {}

    ~ProxyLink() override {
        for (ProxyConnection& connection : shared_.open) connection.close();
        delete_all(shared_.closed);
    }

    ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) override {
        return relay(order_for(Order::Kind::connect, local, remote, greeting), nullptr);
    }

    ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) override {
        Order order =
            order_for(Order::Kind::accept, request->local_address(), request->remote_address(), greeting);
        order.call = static_cast<ProxyRequest&>(*request).call.id;
        return relay(order, std::move(request));
    }

    std::span<const LinkEvent> poll() noexcept override {
        events_.clear();
        if (!shared_.closed.empty() || !shared_.failed.empty()) [[unlikely]]
            run_deferred_work();
        // An empty batch must mean that nothing is waiting, also after one that held only completions.
        while (events_.all().empty()) {
            const std::span<const LinkEvent> batch = shared_.rings.poll();
            if (batch.empty()) break;
            for (const LinkEvent& event : batch)
                static_cast<ProxyConnection*>(event.connection->owner)->translate(event, events_);
        }
        return events_.all();
    }

    void arm() noexcept override { shared_.rings.arm(); }
    int wake_fd() const override { return shared_.rings.wake_fd(); }

    TimePoint service(TimePoint now) noexcept override {
        shared_.service_set.for_each_ready([](void* connection) {
            if (connection) static_cast<ProxyConnection*>(connection)->receive_reply();
        });
        const TimePoint redial = place_orders() ? kNever : now + kRedialInterval;
        return std::min(shared_.rings.service(now), redial);
    }

    int service_fd() const override { return shared_.service_set.fd(); }
    void report(Statistics&) const override {}

private:
    Order order_for(Order::Kind kind, const Address& local, const Address& remote, Bytes greeting) const {
        return {.kind = kind,
                .port_number = port_number_,
                .device = device_,
                .local = shm::encode(local),
                .remote = shm::encode(remote),
                .greeting = Greeting(greeting)};
    }

    ConnectionHandle relay(const Order& order, std::unique_ptr<Request> request) {
        auto* connection = new ProxyConnection(shared_, order, std::move(request));
        if (order.kind == Order::Kind::accept) {
            shared_.to_order.push_front(*connection); // its peer is waiting already
        } else {
            shared_.to_order.push_back(*connection);
        }
        place_orders();
        return ConnectionHandle(connection);
    }

    // False if the daemon's backlog is full.
    bool place_orders() noexcept {
        while (!shared_.to_order.empty() && shared_.orders_out < kMostOrdersOut) {
            if (!shared_.to_order.pop_front().order()) return false;
        }
        return true;
    }

    [[gnu::noinline]] void run_deferred_work() noexcept {
        delete_all(shared_.closed);
        place_orders(); // a closed connection may have freed a turn
        while (!shared_.failed.empty() && !events_.full()) shared_.failed.pop_front().report_fault(events_);
    }

    const DeviceName device_;
    const uint8_t port_number_;
    Resources shared_;
    Events events_;
};

} // namespace

std::unique_ptr<Link> open_proxy_link(const Port& port, const Settings& settings) {
    return std::make_unique<ProxyLink>(port, settings);
}

} // namespace ibx::proxy
