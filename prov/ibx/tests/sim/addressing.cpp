#include "sim/addressing.h"

#include <netinet/ip.h>

#include <algorithm>
#include <cstring>

#include "sim/region.h"

using namespace ibx::sim;

namespace {

constexpr int kRoceGidTableLength = 16;
constexpr uint64_t kLinkLocalPrefix = uint64_t{0xfe80} << 48;
constexpr uint16_t kFullMember = 0x8000;
constexpr uint8_t kHopLimit = 64;
constexpr uint8_t kNextHeaderInfiniband = 0x1b;
constexpr size_t kIpv4HeaderOffset = sizeof(ibv_grh) - sizeof(iphdr);
constexpr size_t kIpv4InGid = sizeof(ibv_gid) - sizeof(in_addr);
constexpr std::byte kUndefined{0xdd};

using AddressHandles = std::unordered_map<const ibv_ah*, std::shared_ptr<const ibv_ah_attr>>;

AddressHandles& address_handles() { return immortal<AddressHandles>(); }

bool same(const ibv_gid& one, const ibv_gid& other) { return std::ranges::equal(one.raw, other.raw); }

ibv_gid gid_of_ipv4(in_addr_t address) {
    ibv_gid gid{};
    gid.raw[kIpv4InGid - 2] = gid.raw[kIpv4InGid - 1] = 0xff;
    std::memcpy(gid.raw + kIpv4InGid, &address, sizeof address);
    return gid;
}

in_addr_t ipv4_in(const ibv_gid& gid) {
    in_addr_t address = 0;
    std::memcpy(&address, gid.raw + kIpv4InGid, sizeof address);
    return address;
}

bool is_ipv4(const ibv_gid& gid) { return same(gid, gid_of_ipv4(ipv4_in(gid))); }

ibv_gid gid_of(const void* address) {
    const auto& ipv4 = *static_cast<const sockaddr_in*>(address);
    if (ipv4.sin_family == AF_INET) return gid_of_ipv4(ipv4.sin_addr.s_addr);
    ibv_gid gid{};
    std::memcpy(gid.raw, &static_cast<const sockaddr_in6*>(address)->sin6_addr, sizeof gid);
    return gid;
}

const ibv_gid_entry* find_gid(const Adapter& adapter, const ibv_gid& gid, ibv_gid_type type) {
    const auto found = std::ranges::find_if(adapter.gids, [&](const ibv_gid_entry& entry) {
        return entry.gid_type == type && same(entry.gid, gid);
    });
    return found == adapter.gids.end() ? nullptr : &*found;
}

int read_grh(const Adapter& adapter, const ibv_grh& grh, ibv_global_route& route) {
    const uint32_t first_word = be32toh(grh.version_tclass_flow);
    const ibv_gid_entry* own = nullptr;
    if (first_word >> 28 == 6) {
        const ibv_gid_type version1 = adapter.is_roce() ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_IB;
        own = find_gid(adapter, grh.dgid, grh.next_hdr == IPPROTO_UDP ? IBV_GID_TYPE_ROCE_V2 : version1);
        route = {.dgid = grh.sgid, .hop_limit = grh.hop_limit, .traffic_class = uint8_t(first_word >> 20)};
    } else {
        iphdr header{};
        std::memcpy(&header, reinterpret_cast<const std::byte*>(&grh) + kIpv4HeaderOffset, sizeof header);
        if (header.version == 4) own = find_gid(adapter, gid_of_ipv4(header.daddr), IBV_GID_TYPE_ROCE_V2);
        route = {.dgid = gid_of_ipv4(header.saddr), .hop_limit = header.ttl, .traffic_class = header.tos};
    }
    if (!own) return fail_with(EINVAL);
    route.sgid_index = own->gid_index;
    return 0;
}

// Of a call that reads an entry of a port's table.
int query_error(std::string_view call, ibv_context* context, uint32_t port, int64_t index, int64_t length) {
    if (const int error = creation_error(call, context)) return error;
    return port == kPort && index >= 0 && index < length ? 0 : EINVAL;
}

} // namespace

namespace ibx::sim {

// As on Linux, a RoCE port has each address twice: for version 1, and then for version 2.
std::vector<ibv_gid_entry> make_gid_table(const Adapter& adapter) {
    const ibv_gid link_local{.global = {htobe64(kLinkLocalPrefix), htobe64(adapter.index + 1)}};
    if (!adapter.is_roce()) return {{link_local, 0, kPort, IBV_GID_TYPE_IB, 0}};
    std::vector<ibv_gid_entry> table;
    const auto add = [&](const ibv_gid& gid) {
        for (const ibv_gid_type type : {IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2})
            table.push_back({gid, uint32_t(table.size()), kPort, type, 0});
    };
    add(link_local);
    if (!adapter.has_ip()) return table;
    add(gid_of(&adapter.ipv4));
    add(gid_of(&adapter.ipv6));
    if (adapter.child_ipv4.sin_family) add(gid_of(&adapter.child_ipv4));
    return table;
}

int gid_table_length(const Adapter& adapter) { return adapter.is_roce() ? kRoceGidTableLength : 1; }

const ibv_gid_entry& gid_for(const Adapter& adapter, const sockaddr& address) {
    const ibv_gid_entry* entry = find_gid(adapter, gid_of(&address), IBV_GID_TYPE_ROCE_V2);
    return entry ? *entry : adapter.gids.front();
}

uint16_t pkey_index_for(const Adapter& adapter, const sockaddr& address) {
    const bool on_child =
        adapter.child_ipv4.sin_family && same(gid_of(&adapter.child_ipv4), gid_of(&address));
    return on_child ? adapter.shape.pkeys.size() - 1 : 0;
}

ibv_ah_attr path_between(const Adapter& from, const sockaddr& source, const Adapter& to,
                         const sockaddr& destination, uint8_t type_of_service) {
    if (!from.is_roce()) return {.dlid = to.lid(), .port_num = kPort};
    return {.grh = {.dgid = gid_for(to, destination).gid,
                    .sgid_index = uint8_t(gid_for(from, source).gid_index),
                    .hop_limit = kHopLimit,
                    .traffic_class = type_of_service},
            .is_global = 1,
            .port_num = kPort};
}

// On RoCE the kernel looks the neighbour up.
int path_error(const Adapter& from, const ibv_ah_attr& path) {
    if (path.port_num != kPort || (from.is_roce() && !path.is_global)) return EINVAL;
    if (path.is_global && path.grh.sgid_index >= from.gids.size()) return EINVAL;
    if (!from.is_roce()) return 0;
    if (is_ipv4(from.gids[path.grh.sgid_index].gid) != is_ipv4(path.grh.dgid)) return EINVAL;
    for (int index = 0; index < world().config.adapters; ++index) {
        if (leads_to(path, adapter_at(index))) return 0;
    }
    return ETIMEDOUT;
}

bool leads_to(const ibv_ah_attr& path, const Adapter& to) {
    if (!to.is_roce() && path.dlid != to.lid()) return false;
    if (!path.is_global) return !to.is_roce();
    return std::ranges::any_of(to.gids,
                               [&](const ibv_gid_entry& entry) { return same(entry.gid, path.grh.dgid); });
}

bool pkeys_match(uint16_t one, uint16_t other) {
    const uint16_t partition = one & ~kFullMember;
    return partition != 0 && partition == (other & ~kFullMember) && ((one | other) & kFullMember);
}

Grh make_grh(const Adapter& from, const ibv_ah_attr& path) {
    Grh bytes;
    bytes.fill(kUndefined);
    if (!path.is_global) return bytes;
    const ibv_gid_entry& own = from.gids[path.grh.sgid_index];
    const bool over_udp = own.gid_type == IBV_GID_TYPE_ROCE_V2;
    if (over_udp && is_ipv4(own.gid)) {
        iphdr header{.tos = path.grh.traffic_class,
                     .ttl = path.grh.hop_limit,
                     .protocol = IPPROTO_UDP,
                     .saddr = ipv4_in(own.gid),
                     .daddr = ipv4_in(path.grh.dgid)};
        header.version = 4;
        header.ihl = sizeof header / sizeof(uint32_t);
        std::memcpy(&bytes[kIpv4HeaderOffset], &header, sizeof header);
        return bytes;
    }
    const ibv_grh header{.version_tclass_flow = htobe32(6U << 28 | uint32_t{path.grh.traffic_class} << 20),
                         .next_hdr = over_udp ? uint8_t{IPPROTO_UDP} : kNextHeaderInfiniband,
                         .hop_limit = path.grh.hop_limit,
                         .sgid = own.gid,
                         .dgid = path.grh.dgid};
    std::memcpy(bytes.data(), &header, sizeof header);
    return bytes;
}

std::shared_ptr<const ibv_ah_attr> path_of(const ibv_ah* handle, const ibv_pd* domain) {
    const auto found = address_handles().find(handle);
    return found != address_handles().end() && handle->pd == domain ? found->second : nullptr;
}

} // namespace ibx::sim

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* path) {
    const Call call;
    if (const int error = creation_error(__func__, domain->context)) return null_with(error);
    if (!has_datagrams()) return null_with(EOPNOTSUPP);
    if (const int error = path_error(adapter_of(domain->context), *path)) return null_with(error);
    auto* handle = new ibv_ah{domain->context, domain};
    address_handles()[handle] = std::make_shared<ibv_ah_attr>(*path);
    ++users_of(domain);
    ++world().live.address_handles;
    return handle;
}

int ibv_destroy_ah(ibv_ah* handle) {
    const Call call;
    if (address_handles().extract(handle).mapped().use_count() > 1)
        violation("destroy-order", "a datagram that has not left yet uses this address handle");
    --users_of(handle->pd);
    --world().live.address_handles;
    delete handle;
    return 0;
}

int ibv_init_ah_from_wc(ibv_context* context, uint8_t port, ibv_wc* completion, ibv_grh* grh,
                        ibv_ah_attr* path) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return fail_with(error);
    *path = {.dlid = completion->slid, .sl = completion->sl, .port_num = port};
    if (!(completion->wc_flags & IBV_WC_GRH)) return 0;
    path->is_global = 1;
    return read_grh(adapter_of(context), *grh, path->grh);
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* domain, ibv_wc* completion, ibv_grh* grh, uint8_t port) {
    ibv_ah_attr path{};
    if (ibv_init_ah_from_wc(domain->context, port, completion, grh, &path) != 0) return nullptr;
    return ibv_create_ah(domain, &path);
}

int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
    const Call call;
    const Adapter& adapter = adapter_of(context);
    if (const int error = query_error(__func__, context, port, index, gid_table_length(adapter)))
        return fail_with(error);
    *gid = index < std::ssize(adapter.gids) ? adapter.gids[index].gid : ibv_gid{};
    return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
                      uint32_t /*flags*/, size_t /*entry_size*/) {
    const Call call;
    const Adapter& adapter = adapter_of(context);
    if (const int error = query_error("ibv_query_gid_ex", context, port, index, gid_table_length(adapter)))
        return errno = error;
    if (index >= adapter.gids.size()) return errno = ENODATA;
    *entry = adapter.gids[index];
    return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t room, uint32_t /*flags*/,
                             size_t /*entry_size*/) {
    const Call call;
    if (const int error = creation_error("ibv_query_gid_table", context)) return -error;
    const auto& gids = adapter_of(context).gids;
    if (room < gids.size()) return -EINVAL;
    return std::ranges::copy(gids, entries).out - entries;
}

int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* pkey) {
    const Call call;
    const auto& pkeys = adapter_of(context).shape.pkeys;
    if (const int error = query_error(__func__, context, port, index, std::ssize(pkeys)))
        return fail_with(error);
    *pkey = htobe16(pkeys[index]);
    return 0;
}

int ibv_get_pkey_index(ibv_context* context, uint8_t port, __be16 pkey) {
    __be16 entry = 0;
    for (int index = 0; ibv_query_pkey(context, port, index, &entry) == 0; ++index) {
        if (entry == pkey) return index;
    }
    return -1;
}
