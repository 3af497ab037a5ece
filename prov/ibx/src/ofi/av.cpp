#include "ofi/av.h"

#include <climits>
#include <cstdio>

#include "ofi/addresses.h"
#include "ofi/av_set.h"
#include "ofi/later_fields.h"
#include "session/peer_table.h"

namespace ibx::ofi {
namespace {

using MaybeAddress = std::optional<Address>;

void tell_endpoints(const Av& av, auto tell, const Address& name, fi_addr_t index) {
    for (Endpoint& endpoint : av.endpoints)
        endpoint.peers.for_each_context(name,
                                        [&](const Address& each) { (endpoint.peers.*tell)(each, index); });
}

fi_addr_t insert_one(Av& av, const MaybeAddress& address, std::optional<fi_addr_t> user_id) {
    if (!address || address->family() != av.domain->family) return FI_ADDR_NOTAVAIL;
    const fi_addr_t index = av.table.insert(*address, user_id);
    tell_endpoints(av, &PeerTable::on_address_inserted, *address, index);
    return index;
}

// Inserts candidate(0), candidate(1) and so on, and reports in the way that the application chose.
int insert_all(Av& av, size_t count, auto candidate, fi_addr_t* indices, uint64_t flags, void* context) {
    return exclusively(av.domain->core, [&] {
        require_flags(flags, FI_MORE | FI_SYNC_ERR | (av.has_user_ids ? 0 : FI_AV_USER_ID));
        require(indices || count == 0 || !(flags & FI_AV_USER_ID), "FI_AV_USER_ID needs the IDs in fi_addr");
        require(count <= INT_MAX, "one call inserts at most 2147483647 addresses");
        require(!av.reports_by_event || av.eq, "an address vector with FI_EVENT needs an event queue",
                FI_ENOEQ);
        require(!(flags & FI_SYNC_ERR) || (context && !av.reports_by_event),
                "FI_SYNC_ERR needs an array as context");
        constexpr const char* kComplaint = "an address is not a socket address of the domain's format";
        size_t inserted = 0;
        for (size_t i = 0; i < count; ++i) {
            std::optional<fi_addr_t> user_id;
            if (av.has_user_ids) user_id = FI_ADDR_NOTAVAIL;
            if (flags & FI_AV_USER_ID) user_id = indices[i];
            const fi_addr_t index = insert_one(av, candidate(i), user_id);
            const bool good = index != FI_ADDR_NOTAVAIL;
            inserted += good;
            if (indices) indices[i] = index;
            if (flags & FI_SYNC_ERR) static_cast<int*>(context)[i] = good ? 0 : FI_EINVAL;
            if (good) continue;
            log::warning("fi_av_insert: ", kComplaint);
            if (!av.reports_by_event) continue;
            av.eq->events.push({.subject = &av.fid,
                                .error = FI_EINVAL,
                                .reason = kComplaint,
                                .context = context,
                                .index = i});
        }
        if (!av.reports_by_event) return static_cast<int>(inserted);

        const fi_eq_entry entry{&av.fid, context, inserted};
        const auto bytes = std::as_bytes(std::span(&entry, 1));
        av.eq->events.push(
            {.type = FI_AV_COMPLETE, .subject = &av.fid, .data = {bytes.begin(), bytes.end()}});
        return 0;
    });
}

int insert(fid_av* handle, const void* addresses, size_t count, fi_addr_t* indices, uint64_t flags,
           void* context) {
    if (!addresses && count > 0) return -FI_EINVAL;
    Av& av = Av::from(handle);
    const size_t stride = Address::any(av.domain->family).size();
    const auto candidate = [&](size_t i) {
        return Address::from(static_cast<const char*>(addresses) + i * stride, stride);
    };
    return insert_all(av, count, candidate, indices, flags, context);
}

MaybeAddress first_address(const Av& av, const char* node, const char* service) {
    const std::vector<Address> found = resolve(node, service, av.domain->family);
    return found.empty() ? MaybeAddress() : found.front();
}

// The host that is `steps` after `node`: by number, or by the digits that end its name.
MaybeAddress later_host(const Av& av, const char* node, const char* service, size_t steps) {
    if (steps == 0) return first_address(av, node, service);
    if (const auto numeric = resolve(node, service, av.domain->family, true); !numeric.empty()) {
        Address::Ip ip = numeric.front().ip();
        for (size_t byte = av.domain->family == AF_INET ? 4 : 16; byte-- > 0; steps >>= 8)
            ip[byte] = steps += ip[byte];
        return Address(av.domain->family, ip, numeric.front().port());
    }
    const std::string name = node;
    const size_t stem = name.find_last_not_of("0123456789") + 1;
    if (stem == name.size()) return std::nullopt;
    std::string digits = std::to_string(std::strtoull(node + stem, nullptr, 10) + steps);
    digits.insert(0, name.size() - stem - std::min(name.size() - stem, digits.size()), '0');
    return first_address(av, (name.substr(0, stem) + digits).c_str(), service);
}

int insert_range(fid_av* handle, const char* node, size_t nodes, const char* service, size_t services,
                 fi_addr_t* indices, uint64_t flags, void* context) {
    if (!node || (services > 0 && nodes > SIZE_MAX / services)) return -FI_EINVAL;
    Av& av = Av::from(handle);
    MaybeAddress host;
    const auto candidate = [&](size_t i) -> MaybeAddress {
        if (i % services == 0) host = later_host(av, node, service, i / services);
        if (!host || host->port() + i % services > UINT16_MAX) return std::nullopt;
        return host->with_port(host->port() + i % services);
    };
    return insert_all(av, nodes * services, candidate, indices, flags, context);
}

int insert_named(fid_av* handle, const char* node, const char* service, fi_addr_t* index, uint64_t flags,
                 void* context) {
    return insert_range(handle, node, 1, service, 1, index, flags, context);
}

int remove(fid_av* handle, fi_addr_t* indices, size_t count, uint64_t flags) {
    return Av::changing_call(handle, [&](Av& av) {
        require_flags(flags, 0);
        require(indices || count == 0, "fi_av_remove got no addresses");
        int result = 0;
        for (const fi_addr_t index : std::span(indices, count)) {
            if (!av.table.at(index)) {
                result = -FI_EINVAL;
                continue;
            }
            const Address name = *av.table.at(index);
            // This wakes them, which may fail.
            for (Endpoint& endpoint : av.endpoints)
                endpoint.peers.for_each_context(name,
                                                [&](const Address& each) { endpoint.peers.find(each); });
            av.table.remove(index);
            tell_endpoints(av, &PeerTable::on_address_removed, name, index);
        }
        for (Worker& worker : av.domain->core.workers) flush_peers(worker.scheduler);
        return result;
    });
}

int look_up(fid_av* handle, fi_addr_t index, void* address, size_t* size) {
    const Av& av = Av::from(handle);
    return controlled(Resident(av.domain->workers), [&] {
        const Address* found = av.table.at(index);
        require(found, "that address is not in the address vector");
        copy_name_out(*found, address, size); // a short buffer is no error here
    });
}

int set_user_id(fid_av* handle, fi_addr_t index, fi_addr_t user_id, uint64_t flags) {
    return Av::changing_call(handle, [&](Av& av) {
        require_flags(flags, 0);
        require(av.has_user_ids, "open the address vector with FI_AV_USER_ID");
        const Address* name = av.table.at(index);
        require(name, "that address is not in the address vector");
        av.table.set_user_id(index, user_id);
        tell_endpoints(av, &PeerTable::on_address_inserted, *name, index);
    });
}

const char* print(fid_av*, const void* address, char* buffer, size_t* size) {
    const int result = guarded([&] {
        require(size && (buffer || *size == 0), "fi_av_straddr got no buffer");
        const MaybeAddress parsed = Address::from(address);
        *size =
            std::snprintf(buffer, *size, "%s", parsed ? address_string(*parsed).c_str() : "(unknown)") + 1;
    });
    return result == 0 ? buffer : nullptr;
}

int bind_to_av(fid* handle, fid* other, uint64_t flags) {
    return Av::changing_call(handle, [&](Av& av) {
        require(other && other->fclass == FI_CLASS_EQ && !av.eq, "an address vector takes one event queue");
        require_flags(flags, 0);
        av.eq = Use(Eq::from(other));
    });
}

fi_ops av_fid_ops = fid_ops(Av::close, bind_to_av);
AvOps av_ops{sizeof(AvOps),      insert,       insert_named, insert_range, remove, look_up, print,
             open_on<AvSet, Av>, kUnsupported, kUnsupported, set_user_id};

} // namespace

Av::Av(Domain& owner, fi_av_attr& attributes, void* context)
    : Object(FI_CLASS_AV, av_fid_ops, context),
      domain(owner),
      reports_by_event(attributes.flags & FI_COMPLETION),
      has_user_ids(attributes.flags & FI_AV_USER_ID),
      shared_table(std::make_shared<AddressTable>(attributes.rx_ctx_bits)) {
    require(attributes.type <= FI_AV_TABLE, "the address vector's type is unknown");
    require(!attributes.name, "address vectors cannot be shared by name", FI_ENOSYS);
    require(attributes.rx_ctx_bits >= 0 && attributes.rx_ctx_bits <= 32, "rx_ctx_bits is at most 32");
    // FI_EVENT has the value of FI_COMPLETION.
    require_flags(attributes.flags, FI_COMPLETION | FI_SYMMETRIC | FI_AV_USER_ID);
    if (attributes.type == FI_AV_UNSPEC) attributes.type = FI_AV_TABLE;
    ops = reinterpret_cast<fi_ops_av*>(&av_ops);
}

} // namespace ibx::ofi
