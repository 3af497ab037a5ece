#include "link/verbs/adapter_events.h"

#include <mutex>

#include "support/fork.h"
#include "support/log.h"

namespace ibx::verbs {
namespace {

constexpr size_t kUsualNotices = 16;

struct Readers {
    std::mutex mutex; // also guards every inbox
    List<AdapterEvents> all;
};

Readers& readers() { return per_process<Readers>(); }

} // namespace

AdapterEvents::AdapterEvents(const Adapter& adapter, const ibv_cq* queue, const Bell& bell)
    : adapter_(adapter), queue_(queue), bell_(bell) {
    inbox_.reserve(kUsualNotices);
    const std::lock_guard lock(readers().mutex);
    adopt_descriptor(fd());
    readers().all.push_back(*this);
}

AdapterEvents::~AdapterEvents() {
    const std::lock_guard lock(readers().mutex);
    unlink();
    for (const AdapterEvents& other : readers().all) {
        if (other.fd() == fd()) return;
    }
    close_in_children(fd(), false);
}

std::optional<AdapterEvents::Notice> AdapterEvents::next() noexcept {
    const std::lock_guard lock(readers().mutex);
    for (ibv_async_event event; ibv_get_async_event(adapter_.context(), &event) == 0;) {
        for (AdapterEvents& reader : readers().all) {
            if (reader.adapter_.context() == adapter_.context()) reader.offer(event);
        }
        ibv_ack_async_event(&event);
    }
    if (inbox_.empty()) return std::nullopt;
    const Notice notice = inbox_.front();
    inbox_.erase(inbox_.begin());
    return notice;
}

void AdapterEvents::forget(uint32_t queue_pair) noexcept {
    const std::lock_guard lock(readers().mutex);
    std::erase_if(inbox_, [=](const Notice& notice) { return notice.queue_pair == queue_pair; });
}

// Other libraries in the process may own objects on the same context.
std::optional<AdapterEvents::Notice> AdapterEvents::notice_of(const ibv_async_event& event) const {
    const auto only_if = [&](bool ours, uint32_t queue_pair = 0) {
        return ours ? std::optional(Notice{event.event_type, queue_pair}) : std::nullopt;
    };
    switch (event.event_type) {
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
            return only_if(event.element.qp->pd == adapter_.domain(), event.element.qp->qp_num);
        case IBV_EVENT_SRQ_ERR:
        case IBV_EVENT_SRQ_LIMIT_REACHED:
            return only_if(event.element.srq->pd == adapter_.domain());
        case IBV_EVENT_CQ_ERR:
            return only_if(event.element.cq == queue_);
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_PORT_ERR:
            return only_if(unsigned(event.element.port_num) == adapter_.port().number);
        default:
            return only_if(event.event_type == IBV_EVENT_DEVICE_FATAL);
    }
}

void AdapterEvents::offer(const ibv_async_event& event) noexcept {
    const std::optional<Notice> notice = notice_of(event);
    if (!notice) return;
    try {
        inbox_.push_back(*notice);
        bell_.ring();
    } catch (const std::bad_alloc&) {
        log::warning("out of memory for the adapter event ", ibv_event_type_str(event.event_type));
    }
}

} // namespace ibx::verbs
