#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <optional>
#include <tuple>

#include "support/list.h"

// On InfiniBand a route is a path record from the subnet administrator, which the whole fabric shares. The
// process keeps one record for each pair of ports, so that it asks once for each host and not for each
// connection.
namespace ibx::verbs {

// One connect's use of a path, until the peer has answered. If it ends before that, the path is forgotten.
// The requests of one event channel must be used under one lock.
class PathRequest : public Hook<> {
public:
    struct Key {
        std::array<uint8_t, sizeof(ibv_gid)> source;
        std::array<uint8_t, sizeof(ibv_gid)> destination;
        uint16_t pkey;
        std::optional<size_t> type_of_service;

        auto fields() const { return std::tie(destination, source, pkey, type_of_service); }
        bool operator<(const Key& other) const { return fields() < other.fields(); }
    };

    // In place of rdma_resolve_route, and with the same events. Throws Failure.
    PathRequest(rdma_cm_id* id, std::optional<size_t> type_of_service, int timeout_ms);
    ~PathRequest();

    // Takes each event of the id. True once the peer has answered.
    bool on_event(rdma_cm_event_type type, int status) noexcept;
    // The record was so old that its LID may be another host's by now, and nobody listened there.
    bool doubts_refusal() const { return doubts_refusal_; }

private:
    enum class State : uint8_t { waiting, querying, given, resolved, done };

    bool take_cached_path() noexcept;
    bool query() noexcept;
    void leave_queue(bool query_ended) noexcept;

    rdma_cm_id* const id_;
    const rdma_event_channel* const channel_;
    const Key key_;
    const int timeout_ms_;
    State state_ = State::waiting;
    bool is_old_ = false;
    bool doubts_refusal_ = false;
};

// For when paths may have changed.
void forget_paths() noexcept;

} // namespace ibx::verbs
