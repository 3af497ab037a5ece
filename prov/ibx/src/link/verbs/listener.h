#pragma once

#include "link/verbs/cm.h"

// Listening through a connection manager. A request owns its id until a link accepts it, and is rejected if
// it is destroyed first.
namespace ibx::verbs {

class VerbsRequest final : public Request {
public:
    VerbsRequest(CmId&& id, const CmEvent& event) noexcept
        : id_(std::move(id)), event_(event), local_(id_->local_address()), remote_(id_->remote_address()) {}
    ~VerbsRequest() override { reject({}); }

    LinkKind kind() const override { return LinkKind::verbs; }
    Bytes greeting() const override { return event_.handshake.greeting(); }
    Address local_address() const override { return local_; }
    Address remote_address() const override { return remote_; }
    void reject(Bytes greeting) noexcept override;

    // The caller takes it like a full backlog, or asks for the other service at once.
    void put_off(unsigned how = Handshake::kAskAgain) noexcept;
    Service service() const { return event_.service; }
    std::string_view adapter() const { return id_ ? id_->adapter_name() : ""; }
    const CmEvent& event() const { return event_; }
    // The id no longer depends on the listener's channel after this. Throws Failure.
    CmId move_to(const SharedChannel& channel, std::string_view adapter, void* context = nullptr);

private:
    CmId id_;
    CmEvent event_;
    Address local_;
    Address remote_;
};

// The first goes through rdma_cm, and the second through whichever serves the port.
std::unique_ptr<Listener> listen_on(const Address& address, const Settings& settings);
std::unique_ptr<Listener> listen_on(const Port& port, const Address& address, const Settings& settings);

} // namespace ibx::verbs
