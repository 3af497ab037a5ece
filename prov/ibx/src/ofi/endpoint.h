#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "ofi/av.h"
#include "ofi/counter.h"
#include "ofi/requests.h"
#include "ofi/shared_context.h"
#include "ofi/shared_transmit.h"

namespace ibx::ofi {

struct Group;

// An active endpoint: the application's choices and bindings, around the worker's Endpoint.
struct Ep : Object<Ep, fid_ep>, Resident {
    // `withheld` are the directions that a scalable endpoint's context lacks.
    Ep(Domain& owner, const fi_info& info, void* context, uint64_t withheld = 0);

    void before_closing();

    // Moves it to the worker of the objects that are bound to it. It takes the locks itself.
    void enable();

    // These need the worker's lock.
    void claim_address();
    void refresh_flags();
    EventQueue& event_queue(); // its own, or else the domain's

    // Throws unless the endpoint is enabled and has the capability.
    void permit(uint64_t direction) const {
        if (!(permitted & direction)) [[unlikely]]
            refuse(direction);
    }

    Peer& peer_at(fi_addr_t address) {
        Peer* known = core->peers.known_route(address);
        return known ? *known : core->peers.route(address);
    }

    // A directed receive names a scalable endpoint, but can wait for only one of its contexts. That is the
    // one of its own index, so where receives may be directed, messages go only between such.
    Peer& source_at(fi_addr_t address) {
        return peer_at(av && !core->peers.is_msg ? av->table.index_in(address) | core->peers.route_context
                                                 : address);
    }
    Peer& destination_at(fi_addr_t address) {
        Peer* known = core->peers.known_route(address);
        return known ? *known : look_up_destination(address);
    }

    // One side of the endpoint.
    struct Side {
        uint64_t op_flags = 0; // as the application set them
        uint64_t forced = 0;   // FI_COMPLETION, unless completions are selective
        uint64_t defaults = 0; // for calls that take no flags
        Use<Cq> cq;
    };

    uint64_t permitted = 0; // the capabilities that calls may use; none before fi_enable
    // Those for which a call may take its buffer to be on the host, and so try a fast tier. FI_INJECT stands
    // for sends that have no descriptor.
    uint64_t on_host = 0;
    uint64_t inject_level = 0; // of completion, for injected messages
    Side transmit;
    Side receive;
    const uint64_t caps;
    const bool has_gpus;            // its domain has FI_HMEM
    std::shared_ptr<Endpoint> core; // made and destroyed under the lock; it may linger after this is closed

    const Use<Domain> domain;
    Use<Av> av;
    Use<Eq> eq;
    Use<SharedContext> shared;
    Use<SharedTransmit> shared_transmit;
    std::vector<Use<Cntr>> counters;
    Counters counted; // what each of those counts
    std::unordered_set<Group*> groups;
    std::unordered_map<uint64_t, uint32_t> joins; // how often each set of members has joined, by its hash
    Address source;
    std::optional<Address> destination;
    const RequestId request;               // the connection request that it was opened for
    std::map<int, size_t> promised_limits; // by option
    bool enabled = false;

protected:
    // The steps of enable().
    void require_bindings();
    std::vector<Resident*> residents_bound() const;
    void move_core_to(Worker& other);
    void start();

    void forget_error_sources() { error_sources_.clear(); }

private:
    const bool wants_shared_context_;
    std::vector<Cntr::ErrorSource> error_sources_;

    Peer& look_up_destination(fi_addr_t address);
    void list_error_sources();
    [[noreturn]] void refuse(uint64_t direction) const;
};

// Where an endpoint will listen or call from, once the fi_info has been found to fit the domain.
Address checked_source(const Domain& domain, const fi_info& info);
// The name of an endpoint that asked for `source` and listens at `bound`.
Address name_of_listener(const Port& port, const Address& source, const Address& bound);

int bind_to_ep(fid* handle, fid* other, uint64_t flags);
int control_ep(fid* handle, int command, void* argument);

extern fi_ops_ep option_ops;
extern fi_ops_cm connection_ops;
extern fi_ops_msg message_ops;
extern fi_ops_tagged tagged_ops;
extern fi_ops_rma rma_ops;
extern fi_ops_atomic atomic_ops;
extern fi_ops_collective collective_ops;

// Has each of its data calls wait for the thread's Turn.
void use_ops_in_turn(fid_ep& ep);

int join_group(fid_ep* ep, const void* address, uint64_t flags, fid_mc** result, void* context) noexcept;

// fi_open_ops(), for rdma/fi_ext_ibx.h.
int open_extension(fid* handle, const char* name, uint64_t flags, void** ops, void* context) noexcept;

} // namespace ibx::ofi
