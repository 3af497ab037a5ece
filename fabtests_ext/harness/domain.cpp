#include "harness/domain.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <rdma/fi_cm.h>

#include <cstring>

namespace ibx::test {

namespace {

// Where things stand in a sockaddr_ib.
constexpr size_t kIbSize = 48;
constexpr size_t kIbPort = 30;
constexpr size_t kIbScope = 40;

size_t port_offset(const sockaddr_storage& storage) {
    return storage.ss_family == AF_IB ? kIbPort : offsetof(sockaddr_in, sin_port);
}

} // namespace

Address Address::parse(const char* host, uint16_t port) {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST};
    addrinfo* found = nullptr;
    require(getaddrinfo(host, std::to_string(port).c_str(), &hints, &found) == 0, "the address is numeric");
    Address address;
    std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return address;
}

Address Address::of(fid* object) {
    Address address;
    size_t size = sizeof address.storage;
    check(fi_getname(object, &address.storage, &size));
    require(size == address.size(), "a name is as long as its family's socket address");
    return address;
}

Address Address::without_token() const {
    if (storage.ss_family != AF_IB) return parse(host().c_str(), port());
    Address bare = *this;
    auto* bytes = reinterpret_cast<std::byte*>(&bare.storage);
    std::memset(bytes + kIbScope, 0, 6); // the LID follows
    return bare;
}

size_t Address::size() const {
    if (storage.ss_family == AF_IB) return kIbSize;
    return storage.ss_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::string Address::host() const {
    char host[NI_MAXHOST] = "";
    if (storage.ss_family == AF_IB) // its GID stands where an IPv6 address does
        return inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_addr, host,
                         sizeof host);
    getnameinfo(reinterpret_cast<const sockaddr*>(&storage), size(), host, sizeof host, nullptr, 0,
                NI_NUMERICHOST);
    return host;
}

Address Address::with_port(uint16_t number) const {
    Address changed = *this;
    number = htons(number);
    std::memcpy(reinterpret_cast<std::byte*>(&changed.storage) + port_offset(storage), &number,
                sizeof number);
    return changed;
}

uint16_t Address::port() const {
    uint16_t number = 0;
    std::memcpy(&number, reinterpret_cast<const std::byte*>(&storage) + port_offset(storage), sizeof number);
    return ntohs(number);
}

Info hints_for(const Options& options) {
    Info hints(fi_allocinfo());
    hints->fabric_attr->prov_name = strdup("ibx");
    hints->ep_attr->type = options.type;
    hints->caps = options.caps | options.more_caps;
    if (options.type == FI_EP_RDM) hints->caps |= FI_DIRECTED_RECV | FI_SOURCE;
    hints->domain_attr->mr_mode = options.mr_mode;
    if (places_buffers()) hints->caps |= FI_HMEM;
    if (offers_mr_hmem() && options.mr_mode != FI_MR_BASIC) hints->domain_attr->mr_mode |= FI_MR_HMEM;
    hints->domain_attr->threading = options.threading;
    hints->domain_attr->data_progress = options.progress;
    hints->domain_attr->av_type = options.av_type;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = options.order;
    hints->tx_attr->op_flags = options.tx_flags;
    hints->rx_attr->op_flags = options.rx_flags;
    hints->tx_attr->size = options.tx_size;
    hints->rx_attr->size = options.rx_size;
    hints->tx_attr->comp_order = options.tx_completion_order;
    const auto set_key = [](auto& attributes, const char* key) {
        if (!key) return;
        attributes.auth_key = reinterpret_cast<uint8_t*>(strdup(key));
        attributes.auth_key_size = std::strlen(key);
    };
    set_key(*hints->ep_attr, options.endpoint_key);
    set_key(*hints->domain_attr, options.domain_key);
    if (const Address& source = options.source; source.storage.ss_family != AF_UNSPEC) {
        const sa_family_t family = source.storage.ss_family;
        hints->addr_format = family == AF_IB      ? FI_SOCKADDR_IB
                             : family == AF_INET6 ? FI_SOCKADDR_IN6
                                                  : FI_SOCKADDR_IN;
        hints->src_addrlen = source.size();
        hints->src_addr = std::memcpy(std::malloc(source.size()), &source.storage, source.size());
    }
    return hints;
}

Info first_info(const fi_info* hints, const char* node, const char* service, uint64_t flags) {
    Info all;
    check(fi_getinfo(kApiVersion, node, service, flags, hints, out(all)));
    require(std::strcmp(all->fabric_attr->prov_name, "ibx") == 0, "the provider's name is exactly ibx");
    Info first(fi_dupinfo(all.get()));
    require(first != nullptr, "the answer can be copied");
    return first;
}

Domain::Domain(Info chosen) : info(std::move(chosen)) {
    check(fi_fabric(info->fabric_attr, out(fabric), nullptr));
    check(fi_domain(fabric.get(), info.get(), out(domain), nullptr));
}

Region Domain::expose(Buffer memory, uint64_t access, uint64_t flags) {
    Region region;
    if (const DeviceBuffer* holder = DeviceBuffer::holding(memory);
        holder && holder->kind() != MemoryKind::pinned_host) {
        const iovec piece{memory.data(), memory.size()};
        const fi_mr_attr attributes{.mr_iov = &piece,
                                    .iov_count = 1,
                                    .access = access,
                                    .requested_key = next_key++,
                                    .iface = FI_HMEM_CUDA,
                                    .device = {.cuda = holder->device()}};
        check(fi_mr_regattr(domain.get(), &attributes, flags, out(region.mr)));
    } else {
        check(fi_mr_reg(domain.get(), memory.data(), memory.size(), access, 0, next_key++, flags,
                        out(region.mr), nullptr));
    }
    region.remote.key = fi_mr_key(region.mr.get());
    if ((info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0)
        region.remote.address = reinterpret_cast<uint64_t>(memory.data());
    return region;
}

void** Domain::descriptors_for(View memory) {
    if ((info->domain_attr->mr_mode & FI_MR_HMEM) == 0) return nullptr;
    const DeviceBuffer* holder = DeviceBuffer::holding(memory);
    if (holder == nullptr) return nullptr;
    const std::lock_guard lock(guard_);
    Described& described = described_[holder->serial()];
    if (!described.region.mr) {
        described.region = expose(holder->span(), FI_SEND | FI_RECV | FI_READ | FI_WRITE);
        described.descriptors.fill(fi_mr_desc(described.region.mr.get()));
    }
    return described.descriptors.data();
}

Owned<fid_cntr> Domain::open_counter(fi_wait_obj wait) const {
    fi_cntr_attr attributes{.events = FI_CNTR_EVENTS_COMP, .wait_obj = wait};
    Owned<fid_cntr> counter;
    check(fi_cntr_open(domain.get(), &attributes, out(counter), nullptr));
    return counter;
}

} // namespace ibx::test
