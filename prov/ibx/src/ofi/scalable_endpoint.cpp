// Scalable endpoints. The transmit and the receive context of one index are two Eps around one Endpoint, so
// each index has its own peers, connections and worker. All of them answer at one address, through a
// Switchboard.

#include "ofi/scalable_endpoint.h"

#include "link/ports.h"
#include "ofi/addresses.h"
#include "ofi/attributes.h"
#include "ofi/endpoint.h"
#include "session/intake.h"
#include "worker/switchboard.h"

namespace ibx::ofi {
namespace {

constexpr uint64_t kTransmitDirections = FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t kReceiveDirections = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

struct Context;

// The two contexts of one index.
struct ContextPair {
    std::mutex mutex;                 // for opening, enabling and closing them; taken before any other lock
    std::array<Context*, 2> open{};   // by Half
    std::optional<Resident> resident; // stands for their Endpoint, so that the second one finds its worker
};

struct ScalableEp : Object<ScalableEp, fid_ep> {
    ScalableEp(Domain& owner, const fi_info& info, void* context);

    const Use<Domain> domain;
    const std::array<size_t, 2> counts; // by Half
    const InfoHandle info;              // for one context
    const Address source;
    Switchboard switchboard;
    const Address name;
    std::array<ContextPair, kMostContexts> pairs;

    std::mutex mutex; // for these two
    Use<Av> av;
    Use<Eq> eq;
};

struct Context : Ep {
    Context(ScalableEp& owner, uint8_t index, Half its_half, const fi_info& info, uint64_t directions,
            void* context);

    static Context& from(struct fid* handle) { return static_cast<Context&>(Ep::from(handle)); }
    uint64_t own_directions() const {
        return half == Half::transmit ? kTransmitDirections : kReceiveDirections;
    }
    Context* partner() const { return pair.open[1 - size_t(half)]; }

    void enable_context();
    void leave_pair();

    const Use<ScalableEp> parent;
    ContextPair& pair;
    const Half half;

private:
    void share_core_of(const Context& other);
    void take_name(uint8_t index);
};

int close_context(fid* handle) {
    Context& context = Context::from(handle);
    if (context.is_inherited()) return 0;
    return guarded([&] {
        context.leave_pair();
        delete &context;
    });
}

int bind_to_context(fid* handle, fid* other, uint64_t flags) {
    Context& context = Context::from(handle);
    return guarded([&] {
        require(other && other->fclass != FI_CLASS_SRX_CTX && other->fclass != FI_CLASS_STX_CTX,
                "a scalable endpoint's context takes queues and counters");
        // Programs pass the same flags for both kinds of context.
        const uint64_t of_partner = (kTransmitDirections | kReceiveDirections) & ~context.own_directions();
        return bind_to_ep(handle, other, flags & ~of_partner);
    });
}

int control_own_context(fid* handle, int command, void* argument) {
    if (command != FI_ENABLE) return control_ep(handle, command, argument);
    return guarded<log::Level::error>([&] { Context::from(handle).enable_context(); });
}

fi_ops context_of_scalable_fid_ops =
    fid_ops(close_context, bind_to_context, control_own_context, open_extension);

fi_ops_cm context_cm_ops{
    sizeof(fi_ops_cm),
    kUnsupported,
    [](fid* handle, void* address, size_t* size) {
        return guarded([&] { return copy_name_out(Context::from(handle).parent->name, address, size); });
    },
    kUnsupported,
    kUnsupported,
    kUnsupported,
    kUnsupported,
    kUnsupported,
    kUnsupported,
    kUnsupported};

Context::Context(ScalableEp& owner, uint8_t index, Half its_half, const fi_info& info, uint64_t directions,
                 void* context)
    : Ep(*owner.domain, info, context, (kTransmitDirections | kReceiveDirections) & ~directions),
      parent(owner),
      pair(owner.pairs[index]),
      half(its_half) {
    fid = {half == Half::transmit ? FI_CLASS_TX_CTX : FI_CLASS_RX_CTX, context, &context_of_scalable_fid_ops};
    cm = &context_cm_ops;

    const std::lock_guard lock(pair.mutex);
    const auto set_up = [&] {
        try {
            require(!pair.open[size_t(half)], "that context is open already", FI_EBUSY);
            if (!partner()) return take_name(index);
            if (half == Half::transmit) partner()->core->peers.queue_size = core->peers.queue_size;
            share_core_of(*partner());
        } catch (...) {
            core.reset(); // while its worker is stopped
            throw;
        }
    };
    with_workers_stopped(domain->core, std::cref(set_up));
    pair.open[size_t(half)] = this;
}

void Context::take_name(uint8_t index) {
    core->peers.name = parent->name.with_context(index);
    core->peers.gate.set_token(parent->name.token(), parent->source.port() == 0);
    core->peers.intake = index < parent->counts[size_t(Half::receive)] ? Intake::pending : Intake::closed;
    parent->switchboard.put_through(index, core->peers, worker->upkeep_fds);
    pair.resident.emplace(pool);
}

void Context::share_core_of(const Context& other) {
    core = other.core;
    move_to(*other.worker);
}

void Context::enable_context() {
    refuse_if_inherited();
    const std::lock_guard lock(pair.mutex);
    {
        const std::lock_guard bindings(parent->mutex);
        const Turn turn(*this);
        const BiasedLock::AnyThread held(worker->lock);
        if (enabled) return;
        require(parent->av && (!av || av.get() == parent->av.get()),
                "bind an address vector to the scalable endpoint before fi_enable", FI_ENOAV);
        av = Use(*parent->av);
        require_bindings();
    }
    Context* const other = partner();
    const auto bindings = [&] {
        std::vector<Resident*> bound{&*pair.resident};
        for (const Context* context : pair.open) {
            if (context) std::ranges::copy(context->residents_bound(), std::back_inserter(bound));
        }
        return bound;
    };
    pool.place(bindings, [&](Worker& chosen) {
        if (&chosen != worker) {
            move_core_to(chosen);
            if (other) other->share_core_of(*this);
        }
        if (half == Half::transmit) return start();
        wake_connected_peers(core->peers);
        start();
        set_intake(core->peers, Intake::open);
        flush_peers(core->peers.scheduler);
    });
}

void Context::leave_pair() {
    const std::lock_guard lock(pair.mutex);
    if (partner()) {
        pool.before_sleep(*worker);
        if (enabled && half == Half::receive) close_intake(*core);
        {
            const BiasedLock::AnyThread held(worker->lock);
            if (enabled) core->stop_reporting(half);
            forget_error_sources();
        }
        if (enabled) finish_half(*core, half);
        core.reset();
    } else {
        before_closing();
        pair.resident.reset();
    }
    pair.open[size_t(half)] = nullptr;
}

// A context has the endpoint's attributes, apart from those that its own name.
template <Half half, typename Attributes>
int open_context(fid_ep* handle, int index, Attributes* own, fid_ep** result, void* context) {
    ScalableEp& sep = ScalableEp::from(handle);
    return guarded([&] {
        sep.refuse_if_inherited();
        require(result, "there is nowhere to put the new object");
        require(index >= 0 && size_t(index) < sep.counts[size_t(half)],
                "the endpoint has no context of that index");
        fi_info info = *sep.info;
        fi_tx_attr tx = info.tx_attr ? *info.tx_attr : fi_tx_attr{};
        fi_rx_attr rx = info.rx_attr ? *info.rx_attr : fi_rx_attr{};
        info.tx_attr = &tx;
        info.rx_attr = &rx;
        Attributes& attributes = std::get<Attributes&>(std::tie(tx, rx));

        uint64_t directions = half == Half::transmit ? kTransmitDirections : kReceiveDirections;
        if (own) {
            Attributes asked = *own;
            require(!(asked.msg_order & ~attributes.msg_order),
                    "a context has only the orders of its endpoint");
            asked.msg_order = attributes.msg_order;
            if (asked.size == 0) asked.size = attributes.size;
            if (asked.caps) directions &= with_implied_directions(asked.caps);
            attributes = asked;
        }
        *result = new Context(sep, uint8_t(index), half, info, directions, context);
    });
}

int bind_to_scalable(fid* handle, fid* other, uint64_t flags) {
    ScalableEp& sep = ScalableEp::from(handle);
    return guarded([&] {
        sep.refuse_if_inherited();
        require_flags(flags, 0);
        const std::lock_guard lock(sep.mutex);
        if (other && other->fclass == FI_CLASS_EQ && !sep.eq) {
            sep.eq = Use(Eq::from(other));
            return;
        }
        require(other && other->fclass == FI_CLASS_AV && !sep.av,
                "a scalable endpoint takes one address vector and one event queue; bind the rest to its "
                "contexts");
        sep.av = Use(of_domain<Av>(*sep.domain, other));
    });
}

// Each context is enabled by itself.
int control_scalable(fid*, int command, void*) { return command == FI_ENABLE ? 0 : -FI_ENOSYS; }

int get_scalable_name(fid* handle, void* address, size_t* size) {
    return guarded([&] { return copy_name_out(ScalableEp::from(handle).name, address, size); });
}

fi_ops scalable_fid_ops = fid_ops(ScalableEp::close, bind_to_scalable, control_scalable);
fi_ops_ep scalable_ops{sizeof(fi_ops_ep),
                       kUnsupported,
                       kNoOption,
                       kNoOption,
                       open_context<Half::transmit, fi_tx_attr>,
                       open_context<Half::receive, fi_rx_attr>,
                       kUnsupported,
                       kUnsupported};
fi_ops_cm scalable_cm_ops{sizeof(fi_ops_cm), kUnsupported, get_scalable_name, kUnsupported, kUnsupported,
                          kUnsupported,      kUnsupported, kUnsupported,      kUnsupported, kUnsupported};

// Data goes through its contexts.
fi_ops_msg no_message_ops{sizeof(fi_ops_msg), kUnsupported, kUnsupported, kUnsupported, kUnsupported,
                          kUnsupported,       kUnsupported, kUnsupported, kUnsupported, kUnsupported};
fi_ops_rma no_rma_ops{sizeof(fi_ops_rma), kUnsupported, kUnsupported, kUnsupported, kUnsupported,
                      kUnsupported,       kUnsupported, kUnsupported, kUnsupported, kUnsupported};
fi_ops_atomic no_atomic_ops{sizeof(fi_ops_atomic), kUnsupported, kUnsupported, kUnsupported, kUnsupported,
                            kUnsupported,          kUnsupported, kUnsupported, kUnsupported, kUnsupported,
                            kUnsupported,          kUnsupported, kUnsupported, kUnsupported};

std::array<size_t, 2> count_contexts(const Domain& domain, const fi_info& info) {
    domain.refuse_if_inherited();
    require(info.ep_attr && info.ep_attr->type == FI_EP_RDM, "a scalable endpoint is FI_EP_RDM");
    require(info.ep_attr->tx_ctx_cnt <= kMostContexts && info.ep_attr->rx_ctx_cnt <= kMostContexts,
            "a scalable endpoint has at most 16 contexts of each kind, and no shared one");
    require(!(info.caps & FI_COLLECTIVE), "a scalable endpoint has no collectives", FI_EOPNOTSUPP);
    require(!(info.caps & FI_DIRECTED_RECV) || !has_unpaired_transmit_contexts(*info.ep_attr),
            "with FI_DIRECTED_RECV, each transmit context needs a receive context of its index");
    return {std::max<size_t>(info.ep_attr->tx_ctx_cnt, 1), std::max<size_t>(info.ep_attr->rx_ctx_cnt, 1)};
}

InfoHandle info_for_contexts(const fi_info& info) {
    InfoHandle copy(checked(fi_dupinfo(&info), "copying an fi_info"));
    copy->ep_attr->tx_ctx_cnt = copy->ep_attr->rx_ctx_cnt = 1;
    copy->handle = nullptr;
    return copy;
}

ScalableEp::ScalableEp(Domain& owner, const fi_info& asked, void* context)
    : Object(FI_CLASS_SEP, scalable_fid_ops, context),
      domain(owner),
      counts(count_contexts(owner, asked)),
      info(info_for_contexts(asked)),
      source(checked_source(owner, *info)),
      switchboard(owner.core, source, std::ranges::max(counts)),
      name(name_of_listener(owner.core.port(), source, switchboard.address())) {
    ops = &scalable_ops;
    cm = &scalable_cm_ops;
    msg = &no_message_ops;
    tagged = &no_tagged_ops;
    rma = &no_rma_ops;
    atomic = &no_atomic_ops;
}

} // namespace

int open_scalable_endpoint(fid_domain* domain, fi_info* info, fid_ep** result, void* context) noexcept {
    return open_on<ScalableEp, Domain>(domain, info, result, context);
}

} // namespace ibx::ofi
