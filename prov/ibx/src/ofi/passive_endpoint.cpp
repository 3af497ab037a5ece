#include "ofi/passive_endpoint.h"

#include <rdma/fi_cm.h>

#include "link/ports.h"
#include "ofi/addresses.h"
#include "ofi/attributes.h"
#include "ofi/auth_keys.h"
#include "ofi/eq.h"
#include "ofi/info.h"
#include "ofi/requests.h"
#include "support/threads/service.h"
#include "wire/hello.h"

namespace ibx::ofi {
namespace {

// The service thread turns its listeners' requests into FI_CONNREQ events.
class PassiveEndpoint final : Service::Task {
public:
    PassiveEndpoint(Fabric& fabric, const fi_info* info)
        : fabric_(fabric),
          settings_(with_traffic_class(Settings::from_environment(), info)),
          info_(copy_if_granted(info)),
          port_(find_port(info->domain_attr->name, settings_)),
          address_(source_address(*info, port_)),
          gate_(true, auth_key_of(*info, fabric.api_version)) {}

    size_t connection_data_limit() const { return ibx::connection_data_limit(gate_.key()); }

    void bind(Eq& eq) {
        require(!eq_, "the passive endpoint has an event queue already");
        eq_ = Use(eq);
    }

    void set_name(const Address& address) {
        require(!membership_, "the passive endpoint is listening already", FI_EOPBADSTATE);
        require(address.family() == address_.family(),
                "the name is not a socket address of the fi_info's format");
        const Address wanted = address.port() == 0 ? address.with_port(address_.port()) : address;
        listeners_.reset();
        listeners_.emplace(port_, wanted, settings_, watched_);
        address_ = wanted;
    }

    Address release_address() {
        require(!membership_, "a passive endpoint that listens cannot give its address away", FI_EOPBADSTATE);
        const Address address = claim_address().address();
        listeners_.reset();
        return address;
    }

    void limit_backlog(int requests) {
        require(requests >= 0, "a backlog is not negative");
        max_requests_ = requests;
    }

    Address name() { return public_name(port_, claim_address().address()); }

    void listen(fid& handle) {
        require(bool(eq_), "bind an event queue before fi_listen", FI_ENOEQ);
        if (membership_) return;
        handle_ = &handle;
        claim_address().start_watching();
        membership_.emplace(static_cast<Task&>(*this), watched_);
    }

    // Requests that the application has not seen are refused.
    ~PassiveEndpoint() {
        membership_.reset();
        if (handle_)
            eq_->events.forget(handle_,
                               [](const EventQueue::Event& event) { take_request(event.info->handle); });
    }

private:
    InfoHandle copy_if_granted(const fi_info* info) const {
        require(info && info->domain_attr && info->fabric_attr && info->ep_attr,
                "fi_passive_ep needs an fi_info from fi_getinfo");
        require(info->ep_attr->type == FI_EP_MSG, "a passive endpoint is for FI_EP_MSG");
        require_granted(fabric_->api_version, *info, settings_);
        return copy_answer(fabric_->api_version, *info);
    }

    AuthKey auth_key_of(const fi_info& info, uint32_t api_version) const {
        const AuthKey of_domain =
            read_auth_key(api_version, info.domain_attr->auth_key, info.domain_attr->auth_key_size);
        return endpoint_auth_key(api_version, *info.ep_attr, of_domain, settings_);
    }

    Listeners& claim_address() {
        if (!listeners_) listeners_.emplace(port_, address_, settings_, watched_);
        return *listeners_;
    }

    // A wildcard listener hears requests on every adapter.
    Port port_of(const Request& request) const {
        if (request.is_local() || has_address(port_, request.local_address())) return port_;
        for (Port& port : allowed_ports(settings_)) {
            if (has_address(port, request.local_address())) return std::move(port);
        }
        // The verbs link has refused such a request already, but the proxy's daemon has settings of its own.
        if (!settings_.devices.empty())
            fail(FI_ECONNREFUSED, "it came to ", request.local_address(), ", which FI_IBX_DEVICES excludes");
        return port_;
    }

    void announce(std::unique_ptr<Request> request) {
        std::optional<Caller> caller = gate_.screen(std::move(request));
        if (!caller) return;
        if (const int limit = max_requests_; limit > 0 && backlog_.use_count() > limit)
            fail(FI_ECONNREFUSED, limit, " wait for an answer already; accept sooner, or raise FI_BACKLOG");
        InfoHandle info = copy_answer(fabric_->api_version, *info_);
        const Port port = port_of(*caller->request);
        place_on_port(*info, port, public_name(port, caller->request->local_address()));
        set_address(info->dest_addr, info->dest_addrlen, caller->request->remote_address());
        std::vector<std::byte> data = std::move(caller->hello.data);
        fid* const handle = info->handle = keep_request(*fabric_, std::move(*caller), backlog_);
        try {
            eq_->events.push(
                {.type = FI_CONNREQ, .subject = handle_, .info = std::move(info), .data = std::move(data)});
        } catch (...) {
            take_request(handle);
            throw;
        }
    }

    // A request is announced one round of the service thread after it came, when the workers have caught up
    // with all that happened before it. So a client's FI_CONNECTED precedes the FI_CONNREQ of its next
    // connection.
    TimePoint serve(TimePoint now, bool) noexcept override {
        try {
            if (arrived_) announce(std::move(arrived_));
        } catch (const std::exception& caught) {
            gate_.log.error("refused a connection request: ", caught.what());
        }
        arrived_ = listeners_->next();
        if (arrived_) return now;
        return listeners_->is_deaf() ? now + std::chrono::seconds(1) : kNever;
    }
    bool goes_last() const override { return true; }

    const Use<Fabric> fabric_;
    const Settings settings_;
    const InfoHandle info_;
    const Port port_;
    Address address_;
    Gate gate_;
    const Backlog backlog_ = std::make_shared<char>();
    std::atomic<int> max_requests_ = 0; // 0 for no limit
    Use<Eq> eq_;
    fid* handle_ = nullptr;
    FdSet watched_;
    std::optional<Listeners> listeners_;
    std::unique_ptr<Request> arrived_;
    std::optional<Service::Membership> membership_;
};

struct Pep : Object<Pep, fid_pep> {
    Pep(Fabric& fabric, const fi_info* info, void* context);

    static int with(struct fid* handle, auto body) {
        return guarded<log::Level::error>([&] {
            from(handle).refuse_if_inherited();
            return body(from(handle).endpoint);
        });
    }

    PassiveEndpoint endpoint;
    Listed<Pep> listed{*this};
};

int bind_to_pep(fid* handle, fid* other, uint64_t flags) {
    if (!other || other->fclass != FI_CLASS_EQ) return -FI_EINVAL;
    if (flags) return -FI_EBADFLAGS;
    return Pep::with(handle, [&](PassiveEndpoint& endpoint) { endpoint.bind(Eq::from(other)); });
}

int control_pep(fid* handle, int command, void* argument) {
    if (command != FI_BACKLOG) return -FI_ENOSYS;
    if (!argument) return -FI_EINVAL;
    const int requests = *static_cast<int*>(argument);
    return Pep::with(handle, [&](PassiveEndpoint& endpoint) { endpoint.limit_backlog(requests); });
}

int get_pep_option(fid* handle, int level, int name, void* value, size_t* size) {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_CM_DATA_SIZE) return -FI_ENOPROTOOPT;
    const size_t limit = Pep::from(handle).endpoint.connection_data_limit();
    return guarded([&] { return copy_out(&limit, sizeof limit, value, size); });
}

int set_pep_name(fid* handle, void* address, size_t size) {
    const auto parsed = Address::from(address, size);
    if (!parsed) return -FI_EINVAL;
    return Pep::with(handle, [&](PassiveEndpoint& endpoint) { endpoint.set_name(*parsed); });
}

int get_pep_name(fid* handle, void* address, size_t* size) {
    return Pep::with(handle, [&](PassiveEndpoint& endpoint) {
        return copy_name_out(endpoint.name().with_token(Token::none), address, size);
    });
}

int listen(fid_pep* pep) {
    return Pep::with(&pep->fid, [&](PassiveEndpoint& endpoint) { endpoint.listen(pep->fid); });
}

int reject(fid_pep*, fid* handle, const void* data, size_t size) {
    return guarded([&] {
        require(data || size == 0, "fi_reject got no data");
        const auto* bytes = static_cast<const std::byte*>(data);
        const std::optional<Caller> caller = take_request(handle);
        require(caller.has_value(), "the handle is not that of an open connection request");
        Hello answer{.kind = Hello::Kind::refused, .connected_endpoint = true};
        answer.data.assign(bytes, bytes + std::min(size, connection_data_limit(caller->credentials.key)));
        caller->request->reject(answer.encode());
    });
}

fi_ops pep_fid_ops = fid_ops(Pep::close, bind_to_pep, control_pep);

fi_ops_ep pep_option_ops{sizeof(fi_ops_ep), kUnsupported, get_pep_option, kNoOption,
                         kUnsupported,      kUnsupported, kUnsupported,   kUnsupported};

fi_ops_cm listening_ops{sizeof(fi_ops_cm), set_pep_name, get_pep_name, kUnsupported, kUnsupported, listen,
                        kUnsupported,      reject,       kUnsupported, kUnsupported};

Pep::Pep(Fabric& fabric, const fi_info* info, void* context)
    : Object(FI_CLASS_PEP, pep_fid_ops, context), endpoint(fabric, info) {
    ops = &pep_option_ops;
    cm = &listening_ops;
}

} // namespace

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** result, void* context) noexcept {
    return open_object<Pep, log::Level::error>(result, Fabric::from(fabric), info, context);
}

std::optional<Address> name_of_passive_endpoint(fid* handle) {
    Pep* pep = Listed<Pep>::find(handle);
    if (!pep) return std::nullopt;
    return pep->endpoint.name();
}

std::optional<Address> take_over_address(fid* handle) {
    Pep* pep = Listed<Pep>::find(handle);
    if (!pep) return std::nullopt;
    return pep->endpoint.release_address();
}

} // namespace ibx::ofi
