#include "info/loopback.h"

#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext_ibx.h>
#include <rdma/fi_tagged.h>
#include <sched.h>

#include <cstdlib>
#include <cstring>

#include "support/failure.h"

namespace ibx::info {
namespace {

constexpr uint32_t kApiVersion = FI_VERSION(1, 17);
constexpr auto kPatience = std::chrono::seconds(30);
constexpr int kWakeUpMilliseconds = 250; // well below the second after which the service thread looks

void must(ssize_t result, const char* call) {
    if (result < 0) fail(-result, call, ": ", fi_strerror(-result));
}

template <typename T>
void open(std::unique_ptr<T, FabricCloser>& owner, const char* name, auto call, auto... arguments) {
    T* object = nullptr;
    must(call(arguments..., &object, nullptr), name);
    owner.reset(object);
}

fi_info* info_for(const Route& route) {
    setenv("FI_IBX_LINK", route.link.c_str(), 1);
    const std::unique_ptr<fi_info, FabricCloser> hints(checked(fi_allocinfo(), "fi_allocinfo"));
    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("ibx");
    const std::string host = route.port ? route.port->addresses.front().host() : "";
    fi_info* info = nullptr;
    must(fi_getinfo(kApiVersion, route.port ? host.c_str() : nullptr, nullptr, route.port ? FI_SOURCE : 0,
                    hints.get(), &info),
         "fi_getinfo");
    return info;
}

} // namespace

std::string Route::name() const { return port ? concat(link, " ", port->device, ":", port->number) : link; }

bool provider_is_loaded() {
    fi_info* first = nullptr;
    fi_getinfo(kApiVersion, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &first);
    const std::unique_ptr<fi_info, FabricCloser> providers(first);
    for (const fi_info* entry = first; entry; entry = entry->next) {
        if (std::string_view(entry->fabric_attr->prov_name) == "ibx") return true;
    }
    return false;
}

Loopback::Loopback(const Route& route) : link_(route.link), info_(info_for(route)) {
    fi_av_attr av_attributes{.type = FI_AV_TABLE};
    fi_cq_attr cq_attributes{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
    open(fabric_, "fi_fabric", fi_fabric, info_->fabric_attr);
    open(domain_, "fi_domain", fi_domain, fabric_.get(), info_.get());
    open(av_, "fi_av_open", fi_av_open, domain_.get(), &av_attributes);
    open(cq_, "fi_cq_open", fi_cq_open, domain_.get(), &cq_attributes);
    sender_ = open_endpoint();
    receiver_ = open_endpoint();

    sockaddr_storage name{};
    size_t length = sizeof name;
    must(fi_getname(&receiver_->fid, &name, &length), "fi_getname");
    must(fi_av_insert(av_.get(), &name, 1, &receiver_address_, 0, nullptr), "fi_av_insert");
    transfer(0);
}

Loopback::Owned<fid_ep> Loopback::open_endpoint() {
    Owned<fid_ep> endpoint;
    open(endpoint, "fi_endpoint", fi_endpoint, domain_.get(), info_.get());
    must(fi_ep_bind(endpoint.get(), &av_->fid, 0), "fi_ep_bind");
    must(fi_ep_bind(endpoint.get(), &cq_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    must(fi_enable(endpoint.get()), "fi_enable");
    return endpoint;
}

std::string Loopback::transfer(size_t size) {
    sent_.resize(size);
    for (size_t i = 0; i < size; ++i) sent_[i] = 1 + i % 251;
    received_.assign(size, 0);
    const uint64_t eager = statistic("eager_sends"), copied = statistic("copied_bytes");

    const TimePoint deadline = now() + kPatience;
    int due = 2;
    must(fi_trecv(receiver_.get(), received_.data(), size, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr),
         "fi_trecv");
    ssize_t posted;
    while ((posted = fi_tsend(sender_.get(), sent_.data(), size, nullptr, receiver_address_, 0, nullptr)) ==
           -FI_EAGAIN) {
        progress(due, deadline);
    }
    must(posted, "fi_tsend");
    while (due > 0) progress(due, deadline);

    if (received_ != sent_) fail(FI_EIO, "a message of ", size, " bytes arrived changed");
    if (statistic(link_ + "_frames") == 0) fail(FI_EIO, "another link carried the message");
    if (statistic("eager_sends") != eager) return "eager";
    return statistic("copied_bytes") != copied ? "rendezvous, copied" : "rendezvous, direct";
}

bool Loopback::wakes_sleeper() {
    const TimePoint deadline = now() + kPatience;
    int due = 1;
    pollfd wakeup{.events = POLLIN};
    must(fi_control(&cq_->fid, FI_GETWAIT, &wakeup.fd), "FI_GETWAIT");
    must(fi_trecv(receiver_.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, nullptr), "fi_trecv");
    for (fid* queue = &cq_->fid; fi_trywait(fabric_.get(), &queue, 1) == -FI_EAGAIN;) progress(due, deadline);
    must(fi_tinject(sender_.get(), nullptr, 0, receiver_address_, 0), "fi_tinject");
    const bool woke = poll(&wakeup, 1, kWakeUpMilliseconds) > 0;
    while (due > 0) progress(due, deadline);
    return woke;
}

void Loopback::progress(int& completions_due, TimePoint deadline) {
    fi_cq_entry entry;
    const ssize_t count = fi_cq_read(cq_.get(), &entry, 1);
    if (count == -FI_EAVAIL) {
        fi_cq_err_entry error{};
        must(fi_cq_readerr(cq_.get(), &error, 0), "fi_cq_readerr");
        fail(error.err, fi_cq_strerror(cq_.get(), error.prov_errno, error.err_data, nullptr, 0));
    }
    if (count != -FI_EAGAIN) {
        must(count, "fi_cq_read");
        completions_due -= count;
    } else if (now() > deadline) {
        fail(FI_ETIMEDOUT, "no completion in ", kPatience.count(), " seconds");
    } else {
        sched_yield();
    }
}

uint64_t Loopback::statistic(const std::string& name) const {
    uint64_t sum = 0;
    for (fid_ep* endpoint : {sender_.get(), receiver_.get()}) {
        void* operations = nullptr;
        uint64_t value = 0;
        must(fi_open_ops(&endpoint->fid, FI_IBX_OPS, 0, &operations, nullptr), "fi_open_ops");
        must(static_cast<fi_ibx_ops*>(operations)->statistic(endpoint, name.c_str(), &value), name.c_str());
        sum += value;
    }
    return sum;
}

} // namespace ibx::info
