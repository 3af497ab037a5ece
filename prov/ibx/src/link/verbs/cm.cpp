#include "link/verbs/cm.h"

#include <fcntl.h>

#include "support/failure.h"
#include "support/fork.h"

namespace ibx::verbs {
namespace {

// Calls of rdma_get_devices that are under way or found an adapter, and the process that made them.
std::atomic<uint64_t> discoveries;
std::atomic<unsigned> discoverer;

} // namespace

bool Devices::usable() noexcept { return discoveries == 0 || discoverer == process_generation(); }

Devices::Devices() {
    if (!usable()) {
        fail(FI_EOPNOTSUPP, "a child cannot use verbs when its parent did before the fork; call exec in the ",
             "child, or fork before the first call of libfabric");
    }
    discoverer = process_generation();
    ++discoveries;
    errno = 0;
    list_.reset(rdma_get_devices(&count_));
    if (!list_) count_ = 0;
    if (count_ == 0) --discoveries;
    if (!list_ && (errno == ENOMEM || errno == EMFILE)) fail_from_errno("listing RDMA adapters");
}

ibv_context* Devices::named(const std::string& name) const {
    for (ibv_context* context : all()) {
        if (name == ibv_get_device_name(context->device)) return context;
    }
    fail(FI_ENODEV, "there is no RDMA adapter named ", quote(name), "; ibx_info lists the adapters");
}

void adopt_descriptor(int fd) noexcept {
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    close_in_children(fd, true);
}

EventChannel::EventChannel() : channel_(rdma_create_event_channel()) {
    if (!channel_ && (errno == ENOENT || errno == ENODEV || errno == EACCES)) {
        const int code = errno;
        fail(code, "opening /dev/infiniband/rdma_cm: ", std::strerror(code), "; run ibx_info --check");
    }
    checked(channel_.get(), "opening /dev/infiniband/rdma_cm");
    adopt_descriptor(fd());
}

EventChannel::~EventChannel() { close_in_children(fd(), false); }

CmId EventChannel::create_id(void* context) const {
    rdma_cm_id* id = nullptr;
    checked(rdma_create_id(channel_.get(), &id, context, RDMA_PS_TCP), "creating an rdma_cm id");
    return CmId(id);
}

void EventChannel::take_over(rdma_cm_id* id) const {
    checked(rdma_migrate_id(id, channel_.get()), "moving a connection request to its domain");
}

std::optional<CmEvent> EventChannel::next() const noexcept {
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel_.get(), &event) != 0) return std::nullopt;
    const rdma_conn_param& offer = event->param.conn;
    const Bytes data(static_cast<const std::byte*>(offer.private_data),
                     offer.private_data ? offer.private_data_len : 0);
    const CmEvent copy{event->event,          event->status,  event->id, offer.responder_resources,
                       offer.initiator_depth, Handshake(data)};
    rdma_ack_cm_event(event);
    return copy;
}

void set_type_of_service(rdma_cm_id* id, const Settings& settings) {
    if (!settings.type_of_service) return;
    auto value = uint8_t(*settings.type_of_service);
    checked(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value),
            "applying FI_IBX_TOS");
}

void send_reject(rdma_cm_id* id, Bytes greeting) noexcept {
    const Handshake handshake(0, greeting);
    rdma_reject(id, handshake.data(), handshake.size());
}

Address local_address_of(rdma_cm_id* id) {
    return Address::from(rdma_get_local_addr(id)).value_or(Address());
}

Address remote_address_of(rdma_cm_id* id) {
    return Address::from(rdma_get_peer_addr(id)).value_or(Address());
}

} // namespace ibx::verbs
