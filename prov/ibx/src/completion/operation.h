#pragma once

#include <rdma/fabric.h>

#include "memory/buffer.h"
#include "memory/registration_cache.h"
#include "support/pool.h"
#include "wire/format.h"

namespace ibx {

struct Operation;
struct Peer;

// What an operation holds while its memory is open to a link.
struct Direct : Transfer, Pooled {
    Operation* operation;
    RegistrationCache::Lease leases[kMaxFragments];

    [[gnu::noinline]] void release_leases() {
        for (auto& lease : std::span(leases, local_count)) lease = {};
    }
};

enum class Role : uint8_t {
    send,
    write,
    read,
    atomic,
    receive,
    serve_write, // the target's side of a peer's write
    serve_read,
    answer, // nothing to report here, but the peer is still owed a frame
};

// What an operation waits for. The step also says which of its peer's lists holds it.
enum class Step : uint8_t {
    // Peer::requests: its turn, and room on the link.
    begin,
    send_tail,

    // Peer::replies: room on the link.
    send_read_offer,
    send_grant,
    send_data,
    send_source_done,
    send_sink_done,
    send_refusal,
    send_withdrawal,

    await_ack,          // Peer::unacknowledged
    await_confirmation, // Peer::unconfirmed

    // Peer::waiting
    await_tail,
    await_sink,   // a grant, or the sink's word that it is done
    await_source, // an offer, data, or the source's word that it is done
    await_transfer,

    posted,     // PostedReceives
    await_turn, // it has ended, and only its place in a ReportOrder holds it
    idle,
};

// The further lists that an operation can stand in.
struct ServingTag;
struct InOrder; // PostedReceives while it is posted, and a ReportOrder once it has started
struct ByContext;
struct BySource;

// One call of the application, or one request of a peer, from its start to its one end.
struct Operation : Hook<>, Pooled, Hook<ServingTag>, Hook<InOrder>, Hook<ByContext>, Hook<BySource> {
    Role role;
    Step step = Step::idle;
    bool launched;       // counts in Session::rma_launched
    bool for_peer;       // counts in Session::replies_owed
    bool awaits_grant;   // this source has made an offer that the sink has not answered
    bool offered;        // ... or has at some time, so the sink has the last word
    bool ended;          // but it is not yet its turn to be reported
    uint8_t group;       // of a hashed receive
    wire::Status status; // this side's or the peer's first failure
    uint32_t posted_at;  // of a receive: the domain's age in seconds
    uint64_t flags;      // libfabric's, for the operation and for its completion
    void* context;
    Peer* peer; // of a posted receive: the one source that it takes, or null

    uint64_t tag;
    uint64_t ignore;
    uint64_t sequence; // the order of posting; of a refusal, the frame that it refuses
    Buffer buffer;

    uint64_t data;
    size_t length; // of the whole message, which a receive's buffer may truncate
    size_t moved;
    wire::Cookie remote_cookie;
    Direct* direct = nullptr;

    Operation* parent; // the multi-receive buffer that this is a slice of
    size_t slices;     // of a multi-receive buffer: those not yet reported

    int error; // once it has `ended`
    uint32_t datatype;
    uint32_t atomic_operation;
    std::vector<wire::Target> targets;
    std::vector<std::byte> copy; // injected payload, atomic operands, or their result

    wire::Cookie cookie() const { return wire::Cookie(uint64_t{generation} << 32 | (index + 1)); }
    bool is_local_request() const { return role <= Role::atomic; }
    bool is_queued() const { return step == Step::begin || step == Step::send_tail; }
    bool is_in_order() const { return Hook<InOrder>::linked(); }
    bool is_source() const { return role == Role::send || role == Role::write || role == Role::serve_read; }
    size_t wanted() const { return std::min(length, buffer.size()); }

    // For FI_INJECT: the application's memory is free from here on.
    void keep_own_copy() {
        if (buffer.front().start == copy.data()) return;
        copy.resize(buffer.size());
        buffer.load(0, copy.data(), copy.size());
        buffer.assign(copy.data(), copy.size());
    }
};

// Started operations that are reported in this order, whenever each of them ends.
using ReportOrder = List<Operation, InOrder>;

// A domain's operations. The pool grows, so that matching never waits for a record.
class Operations {
public:
    bool has_spare() const { return pool_.has_spare(); }
    void reserve() { pool_.reserve(); }
    void reserve_direct() { directs_.reserve(); }
    // Gives back what a burst has left unused, and says whether there was any.
    bool trim() noexcept {
        const bool trimmed_directs = directs_.trim();
        return pool_.trim() || trimmed_directs;
    }

    // Enough for a posted receive; start() sets the rest.
    Operation& take(Role role, uint64_t flags, void* context, Peer* peer) {
        Operation& operation = pool_.take();
        operation.role = role;
        operation.flags = flags;
        operation.context = context;
        operation.peer = peer;
        return operation;
    }

    static Operation& start(Operation& operation, size_t length) {
        operation.launched = operation.for_peer = operation.awaits_grant = operation.offered =
            operation.ended = false;
        operation.status = wire::Status::ok;
        operation.length = length;
        operation.moved = 0;
        operation.remote_cookie = wire::Cookie::none;
        operation.parent = nullptr;
        return operation;
    }

    // The operation must be in no list, and hold no Direct.
    void give_back(Operation& operation) {
        operation.step = Step::idle;
        pool_.give_back(operation);
    }

    Operation* find(wire::Cookie cookie) const {
        return pool_.find(static_cast<uint32_t>(cookie) - 1, static_cast<uint64_t>(cookie) >> 32);
    }

    Direct& attach_direct(Operation& operation) {
        if (!operation.direct) operation.direct = &directs_.take();
        operation.direct->operation = &operation;
        return *operation.direct;
    }

    void drop_direct(Operation& operation) {
        if (!operation.direct) return;
        if (!operation.direct->bounced) operation.direct->release_leases();
        directs_.give_back(*std::exchange(operation.direct, nullptr));
    }

private:
    Pool<Operation> pool_;
    Pool<Direct> directs_;
};

// A started operation that is still being filled in. If that throws, it goes back to its pool.
class NewOperation {
public:
    NewOperation(Operations& operations, Role role, uint64_t flags, void* context, Peer* peer, size_t length)
        : operation_(&Operations::start(operations.take(role, flags, context, peer), length), {&operations}) {
    }

    Operation* operator->() const { return operation_.get(); }
    Operation& release() { return *operation_.release(); }

private:
    struct GiveBack {
        void operator()(Operation* operation) const { operations->give_back(*operation); }
        Operations* operations;
    };

    std::unique_ptr<Operation, GiveBack> operation_;
};

} // namespace ibx
