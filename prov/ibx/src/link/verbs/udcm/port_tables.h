#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <vector>

#include "support/net/address.h"
#include "support/settings.h"

// A port's GIDs and P_Keys, and the paths that they make without a query to the subnet administrator.
namespace ibx::verbs::udcm {

// What FI_IBX_PKEY and FI_IBX_GID_INDEX ask for.
struct TableChoice {
    explicit TableChoice(const Settings& settings) : pkey(settings.pkey), gid_index(settings.gid_index) {}
    bool operator==(const TableChoice&) const = default;

    std::optional<size_t> pkey;
    std::optional<size_t> gid_index;
};

struct TrafficClass {
    uint8_t service_level = 0;   // on InfiniBand
    uint8_t type_of_service = 0; // on RoCE
};

// A snapshot of the entries that the choice allows.
class PortTables {
public:
    struct Gid {
        Address address; // on RoCE, the IP address that it stands for
        uint8_t index;
    };
    struct Pkey {
        uint16_t value;
        uint16_t index;
    };

    // Throws Failure.
    PortTables(ibv_context* context, unsigned port_number, const TableChoice& choice);

    // Why no connection can be made with these, as words that follow the port's name. Empty if one can.
    std::string lack() const;
    const std::vector<Gid>& gids() const { return gids_; } // the likeliest to be within reach first
    const Gid* find(const Address& address) const;
    Pkey pkey() const { return pkey_.value_or(Pkey{}); }
    uint16_t lid() const { return attributes_.lid; }
    ibv_mtu mtu() const { return attributes_.active_mtu; }
    bool is_roce() const { return attributes_.link_layer == IBV_LINK_LAYER_ETHERNET; }

    // On InfiniBand, `remote` must have a locator.
    ibv_ah_attr path(const Gid& local, const Address& remote, TrafficClass traffic_class) const;

private:
    void read_gids(ibv_context* context);
    void read_pkeys(ibv_context* context);

    uint8_t port_number_;
    TableChoice choice_;
    ibv_port_attr attributes_;
    std::vector<Gid> gids_;
    std::vector<uint16_t> all_pkeys_;
    std::optional<Pkey> pkey_;
};

// An IPv4 address is mapped into IPv6.
ibv_gid gid_of(const Address& address);

} // namespace ibx::verbs::udcm
