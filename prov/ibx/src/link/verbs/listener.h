#pragma once

#include "link/verbs/cm.h"

// Listening through rdma_cm. A request owns its id until a link accepts it, and is rejected if it is
// destroyed first.
namespace ibx::verbs {

class VerbsRequest final : public Request {
public:
    VerbsRequest(CmId&& id, const CmEvent& event) noexcept
        : id_(std::move(id)),
          event_(event),
          local_(local_address_of(id_.get())),
          remote_(remote_address_of(id_.get())) {}
    ~VerbsRequest() override { reject({}); }

    LinkKind kind() const override { return LinkKind::verbs; }
    Bytes greeting() const override { return event_.handshake.greeting(); }
    Address local_address() const override { return local_; }
    Address remote_address() const override { return remote_; }
    void reject(Bytes greeting) noexcept override;

    // The caller takes it like a full backlog, or asks for the other service at once.
    void put_off(unsigned how = Handshake::kAskAgain) noexcept;
    Service service() const { return event_.service; }
    std::string_view adapter() const { return id_ ? adapter_name_of(id_) : ""; }
    const CmEvent& event() const { return event_; }
    // The id no longer depends on the listener's channel after this. Throws Failure.
    CmId move_to(const SharedChannel& channel, std::string_view adapter);

private:
    CmId id_;
    CmEvent event_;
    Address local_;
    Address remote_;
};

std::unique_ptr<Listener> listen_on(const Address& address, const Settings& settings);

} // namespace ibx::verbs
