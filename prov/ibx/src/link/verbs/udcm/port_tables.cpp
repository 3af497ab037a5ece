#include "link/verbs/udcm/port_tables.h"

#include <algorithm>

#include "link/verbs/adapter.h"
#include "support/failure.h"

namespace ibx::verbs::udcm {
namespace {

constexpr uint16_t kFullMember = 0x8000;
constexpr uint8_t kHopLimit = 64;
constexpr std::array<uint8_t, 12> kIpv4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

Address address_of(const ibv_gid& gid, bool is_roce) {
    const auto bytes = std::bit_cast<Address::Ip>(gid.raw);
    if (!is_roce) return {AF_IB, bytes, 0};
    if (!std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), bytes.begin())) return {AF_INET6, bytes, 0};
    return {AF_INET, {bytes[12], bytes[13], bytes[14], bytes[15]}, 0};
}

} // namespace

ibv_gid gid_of(const Address& address) {
    const Address::Ip ip = address.ip();
    ibv_gid gid{};
    if (address.family() == AF_INET) {
        std::copy_n(ip.begin(), sizeof(in_addr), std::ranges::copy(kIpv4Prefix, gid.raw).out);
    } else {
        std::ranges::copy(ip, gid.raw);
    }
    return gid;
}

PortTables::PortTables(ibv_context* context, unsigned port_number, const TableChoice& choice)
    : port_number_(port_number), choice_(choice), attributes_(query_port(context, port_number)) {
    read_gids(context);
    read_pkeys(context);
}

// A RoCE port lists each address once for each version. Only version 2 is routable, so it goes first.
void PortTables::read_gids(ibv_context* context) {
    size_t room = 1;
    for (unsigned port = query_device(context).phys_port_cnt; port > 0; --port)
        room += query_port(context, port).gid_tbl_len;
    std::vector<ibv_gid_entry> table(room);
    const ssize_t count = ibv_query_gid_table(context, table.data(), table.size(), 0);
    check_verb(int(std::min<ssize_t>(count, 0)), "reading an adapter's GID table");
    table.resize(count);
    std::ranges::stable_sort(table, {}, [&](const ibv_gid_entry& entry) {
        return std::pair(address_of(entry.gid, is_roce()).reach_rank(),
                         entry.gid_type != IBV_GID_TYPE_ROCE_V2);
    });
    for (const ibv_gid_entry& entry : table) {
        const size_t wanted = choice_.gid_index.value_or(is_roce() ? entry.gid_index : 0);
        const Address address = address_of(entry.gid, is_roce());
        if (entry.port_num == port_number_ && entry.gid_index == wanted && wanted <= UINT8_MAX &&
            !find(address))
            gids_.push_back({address, uint8_t(wanted)});
    }
}

// Two limited members of a partition cannot reach each other, so a full membership is preferred.
void PortTables::read_pkeys(ibv_context* context) {
    for (uint16_t index = 0; index < attributes_.pkey_tbl_len; ++index) {
        __be16 entry = 0;
        check_verb(ibv_query_pkey(context, port_number_, index, &entry), "reading a port's P_Key table");
        const uint16_t value = be16toh(entry);
        if ((value & ~kFullMember) == 0) continue;
        all_pkeys_.push_back(value);
        if ((choice_.pkey.value_or(value) | kFullMember) != (value | kFullMember)) continue;
        if (!pkey_ || (value & kFullMember)) pkey_ = {value, index};
        if (value & kFullMember) return;
    }
}

std::string PortTables::lack() const {
    if (gids_.empty() && choice_.gid_index)
        return concat("has no GID at FI_IBX_GID_INDEX=", *choice_.gid_index,
                      "; ibv_devinfo -v lists its table");
    if (gids_.empty()) return "has no GID; give its network interface an address";
    if (pkey_) return {};
    if (!choice_.pkey) return "is in no partition; check the subnet manager's configuration";
    std::string text =
        concat("is not in the partition FI_IBX_PKEY=", hex(*choice_.pkey), "; its P_Keys are:");
    for (const uint16_t value : all_pkeys_) text += concat(" ", hex(value));
    return text;
}

const PortTables::Gid* PortTables::find(const Address& address) const {
    const auto found =
        std::ranges::find_if(gids_, [&](const Gid& gid) { return gid.address.same_host(address); });
    return found == gids_.end() ? nullptr : &*found;
}

// Within an InfiniBand subnet the LID is enough, except for a further GID or a virtual function.
ibv_ah_attr PortTables::path(const Gid& local, const Address& remote, TrafficClass traffic_class) const {
    ibv_ah_attr path{.port_num = port_number_};
    if (!is_roce()) {
        path.dlid = remote.locator().lid;
        path.sl = traffic_class.service_level;
        if (local.index == 0 && !(attributes_.flags & IBV_QPF_GRH_REQUIRED)) return path;
    }
    path.is_global = 1;
    path.grh = {.dgid = gid_of(remote),
                .sgid_index = local.index,
                .hop_limit = kHopLimit,
                .traffic_class = is_roce() ? traffic_class.type_of_service : uint8_t{0}};
    return path;
}

} // namespace ibx::verbs::udcm
