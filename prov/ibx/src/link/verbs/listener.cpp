#include "link/verbs/listener.h"

#include "support/failure.h"
#include "support/log.h"

namespace ibx::verbs {
namespace {

constexpr int kBacklog = 1024; // the kernel's default for net.rdma_ucm.max_backlog

class VerbsListener final : public Listener {
public:
    VerbsListener(const Address& address, const Settings& settings) {
        if (rdma_bind_addr(id_.get(), const_cast<sockaddr*>(address.get())) != 0) refuse(address);
        set_type_of_service(id_.get(), settings);
        if (rdma_listen(id_.get(), kBacklog) != 0) refuse(address);
        address_ = address.with_port(ntohs(rdma_get_src_port(id_.get())));
    }

    Address address() const override { return address_; }
    int fd() const override { return channel_->fd(); }

    // Events of requests that are not accepted yet come here too. They make the accept fail.
    std::unique_ptr<Request> next() noexcept override {
        while (const std::optional<CmEvent> event = channel_->next()) {
            if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
                if (std::unique_ptr<Request> request = admit(*event)) return request;
            } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL && event->id == id_.get()) {
                log::error("no longer listening at ", address_, ": its adapter was removed");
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

    std::unique_ptr<Request> admit(const CmEvent& event) noexcept {
        CmId id(event.id);
        if (!event.handshake.has_usable_limits() || event.handshake.greeting().empty() ||
            event.initiator_depth == 0 || event.responder_resources == 0) {
            log::error("refused a connection from ", remote_address_of(id.get()), ": ", kOtherVersion);
            send_reject(id.get(), {});
            return nullptr;
        }
        try {
            return std::make_unique<VerbsRequest>(channel_, std::move(id), event);
        } catch (const std::bad_alloc&) {
            log::warning("out of memory for a connection request");
            return nullptr;
        }
    }

    Devices devices_;
    std::shared_ptr<const EventChannel> channel_ = std::make_shared<EventChannel>();
    CmId id_ = channel_->create_id();
    Address address_;
};

} // namespace

void VerbsRequest::reject(Bytes greeting) noexcept {
    if (id_) send_reject(id_.get(), greeting);
    id_.reset();
}

CmId VerbsRequest::move_to(const EventChannel& channel, const ibv_context* adapter) {
    if (!id_) fail(FI_EINVAL, "the request from ", remote_, " has been rejected already");
    if (id_->verbs != adapter) {
        fail(FI_EINVAL, "the request from ", remote_, " came through ",
             ibv_get_device_name(id_->verbs->device), ", and only a domain on that adapter can accept it");
    }
    channel.take_over(id_.get());
    return std::move(id_);
}

std::unique_ptr<Listener> listen_on(const Address& address, const Settings& settings) {
    return std::make_unique<VerbsListener>(address, settings);
}

} // namespace ibx::verbs
