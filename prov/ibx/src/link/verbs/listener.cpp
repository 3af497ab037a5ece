#include "link/verbs/listener.h"

#include "link/port_choice.h"
#include "link/verbs/cm/reaper.h"
#include "link/verbs/contexts.h"
#include "link/verbs/ports.h"
#include "support/failure.h"
#include "support/rationed_log.h"

namespace ibx::verbs {
namespace {

using namespace std::chrono_literals;

constexpr int kBacklog = 1024;     // the kernel's default for net.rdma_ucm.max_backlog
constexpr int kEventsPerCall = 64; // so that a flood of refused callers holds up nothing else
constexpr Duration kPortHandover = 100ms;
constexpr Duration kLongestWaitForPort = 1s;

// A port is free only once the reaper has destroyed its id. So binding, and closing a well-known port, wait a
// bounded time for the reaper.
class VerbsListener final : public Listener {
public:
    VerbsListener(SharedChannel channel, const Address& address, const Settings& settings)
        : well_known_port_(address.port()),
          type_of_service_(settings.type_of_service),
          channel_(std::move(channel)) {
        if (!id_->bind(address)) {
            if (errno == EADDRINUSE) await_reaping_of(well_known_port_, kLongestWaitForPort);
            if (!id_->bind(address)) refuse(address);
        }
        id_->set_type_of_service(type_of_service_);
        if (!id_->listen(kBacklog)) refuse(address);
        if (address.is_any() && !settings.devices.empty())
            allowed_ports_ = select_ports(find_ports(settings), settings.devices);
        const Address bound = id_->local_address();
        address_ = address.with_port(bound.port()).with_locator(bound.locator());
        listen_for_datagram_callers();
    }

    // Another process may be waiting to take a well-known port over.
    ~VerbsListener() override {
        id_.reset();
        datagram_id_.reset();
        if (well_known_port_) await_reaping_of(well_known_port_, kPortHandover);
    }

    Address address() const override { return address_; }
    int fd() const override { return channel_->fd(); }
    bool is_deaf() const override { return !id_ || retry_datagrams_at_ != kNever; }

    // The channel also gives events of requests that are not yet accepted. They are ignored, as the accept
    // then fails.
    std::unique_ptr<Request> next() noexcept override {
        if (!id_) listen_again();
        if (id_ && retry_datagrams_at_ != kNever && now() >= retry_datagrams_at_)
            listen_for_datagram_callers();
        for (int count = 0; count < kEventsPerCall; ++count) {
            const std::optional<CmEvent> event = channel_->next();
            if (!event) break;
            if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
                if (std::unique_ptr<Request> request = admit(*event)) return request;
            } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL && id_ && event->id == id_->handle()) {
                log::warning("not listening at ", address_, " until its adapter is back");
                id_.reset();
                datagram_id_.reset();
            }
        }
        return nullptr;
    }

private:
    [[noreturn]] static void refuse(const Address& address) {
        const int code = errno;
        fail(
            code, "listening at ", address, ": ", std::strerror(code),
            code == ENODEV || code == EADDRNOTAVAIL ? "; ibx_info lists the addresses of RDMA adapters" : "");
    }

    void listen_again() noexcept try {
        release_removed_adapters();
        CmId id = channel_->create_id();
        if (!id->bind(address_)) return id.release()->destroy_now();
        id->set_type_of_service(type_of_service_);
        if (!id->listen(kBacklog)) return;
        id_ = std::move(id);
        listen_for_datagram_callers();
    } catch (const std::exception& caught) {
        log::info("cannot listen at ", address_, " yet: ", caught.what());
    }

    // iWARP has no such service. A caller that finds none here asks for a queue pair instead.
    void listen_for_datagram_callers() noexcept try {
        retry_datagrams_at_ = kNever;
        if (id_->is_on_iwarp()) return;
        CmId id = channel_->create_id(nullptr, Service::datagram);
        if (!id->bind(address_)) {
            // Some call on this host may have drawn the same number in that port space, and is soon over.
            const int error = errno;
            if (error == EADDRINUSE) retry_datagrams_at_ = now() + kPortHandover;
            id.release()->destroy_now();
            fail(error, std::strerror(error));
        }
        id->set_type_of_service(type_of_service_);
        if (!id->listen(kBacklog)) fail_from_errno("listening");
        datagram_id_ = std::move(id);
    } catch (const std::exception& caught) {
        log::info("taking no datagrams at ", address_, ": ", caught.what());
    }

    bool may_serve(const Address& dialled) const {
        const auto serves = [&](const Port& port) { return has_address(port, dialled); };
        return !allowed_ports_ || std::any_of(allowed_ports_->begin(), allowed_ports_->end(), serves);
    }

    std::unique_ptr<Request> admit(const CmEvent& event) noexcept try {
        CmId id = channel_->id_of_request(event);
        const Address remote = id->remote_address();
        const bool lacks_reads = event.service == Service::connected &&
                                 (event.initiator_depth == 0 || event.responder_resources == 0);
        if (!event.handshake.has_usable_limits() || event.handshake.greeting().empty() || lacks_reads) {
            refusals_.error("refused a connection from ", remote, ": ", kOtherVersion);
        } else if (const Address dialled = id->local_address(); !may_serve(dialled)) {
            refusals_.error("refused a connection from ", remote, ": FI_IBX_DEVICES leaves out ",
                            dialled.host());
        } else {
            return std::make_unique<VerbsRequest>(std::move(id), event);
        }
        send_reject(*id, {});
        return nullptr;
    } catch (const std::bad_alloc&) {
        refusals_.error("refused a connection for want of memory");
        return nullptr;
    }

    const uint16_t well_known_port_; // 0 if the kernel chose
    const std::optional<size_t> type_of_service_;
    const SharedChannel channel_;
    CmId id_ = channel_->create_id();
    CmId datagram_id_;
    TimePoint retry_datagrams_at_ = kNever;
    std::optional<std::vector<Port>> allowed_ports_; // set if it listens on the wildcard under FI_IBX_DEVICES
    RationedLog refusals_;
    Address address_;
};

} // namespace

void VerbsRequest::reject(Bytes greeting) noexcept {
    if (id_) send_reject(*id_, greeting);
    id_.reset();
}

void VerbsRequest::put_off(unsigned how) noexcept {
    if (id_) send_reject(*id_, {}, how);
    id_.reset();
}

CmId VerbsRequest::move_to(const SharedChannel& channel, std::string_view adapter, void* context) {
    if (!id_) fail(FI_EINVAL, "the request from ", remote_, " has been rejected already");
    if (id_->adapter_name() != adapter) {
        fail(FI_EINVAL, "the request from ", remote_, " came through ", id_->adapter_name(),
             ", and only a domain on that adapter can accept it");
    }
    id_->move_to(channel, context);
    return std::move(id_);
}

std::unique_ptr<Listener> listen_on(const Address& address, const Settings& settings) {
    return std::make_unique<VerbsListener>(open_rdma_cm_channel(), address, settings);
}

std::unique_ptr<Listener> listen_on(const Port& port, const Address& address, const Settings& settings) {
    return std::make_unique<VerbsListener>(open_channel(port, settings), address, settings);
}

} // namespace ibx::verbs
