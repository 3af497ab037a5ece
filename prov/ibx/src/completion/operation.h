#pragma once

#include <rdma/fabric.h>

#include "link/link.h"
#include "memory/gpu/work.h"
#include "memory/regions.h"
#include "wire/format.h"

// The record of everything that outlasts the call or the frame that began it, and a worker's pool of them.
namespace ibx {

struct Operation;
struct Peer;

// What an operation holds while a link may read or write its memory.
struct ZeroCopy : Transfer, Pooled {
    Operation* operation;
    RegistrationCache::Lease leases[kMaxFragments];
    uint8_t lease_count; // unless it is bounced

    [[gnu::noinline]] void release_leases() {
        for (auto& lease : std::span(leases, lease_count)) lease = {};
    }
};

enum class Role : uint8_t {
    // The application's requests.
    send,
    write,
    read,
    atomic,
    // Its receives, and the target's side of a peer's RMA.
    receive,
    serve_write,
    serve_read,
    answer, // nothing to report here, but the peer is still owed a frame
};

// What an operation waits for. The step also says which list holds it.
enum class Step : uint8_t {
    begin,              // Session::requests: its turn, and room on the link
    send_tail,          // Session::requests: room for the rest of an eager message
    reply,              // Session::replies: room on the link
    await_ack,          // Session::unacknowledged
    await_confirmation, // Session::unconfirmed
    await_tail,         // Session::waiting: the rest of an eager message
    await_sink,         // Session::waiting: a CTS or a FIN
    await_source,       // Session::waiting: an RTS, data, or the source's FIN
    await_transfer,     // Session::waiting: the link's READ or WRITE
    posted,             // PostedReceives
    await_turn,         // a ReportOrder alone: it has ended, and an earlier operation has not
    idle,
};

// How far the source of a rendezvous has come with its RTS.
enum class Rts : uint8_t { none, open, answered };

// The payloads. An operation has the one that goes with its role.
struct SendState {
    uint64_t tag;
};

struct MultiReceiveState {
    size_t least_room; // the buffer is released once it has less
    uint32_t slices;   // that have not been reported
    bool cancelled;    // so the last of them reports that
};

struct ReceiveState {
    uint64_t tag;
    uint64_t ignore;
    uint64_t sequence;  // the order of posting, once PostedReceives has hashed it
    uint32_t posted_at; // the worker's age in seconds
    uint8_t group;      // the hash table that holds it
    union {
        Operation* parent; // once it has its message: the multi-receive buffer that it is a slice of, or null
        MultiReceiveState multi; // of such a buffer, which never has a message of its own
    };
};

struct AtomicState {
    uint32_t datatype;
    uint32_t operation;
};

// Of a read or a write whose transfer is tentative.
struct RmaState {
    uint64_t shift;  // from its targets' addresses to the adapter's
    uint64_t region; // as wire::Key's
    bool is_counted; // by the target
};

struct NackState {
    uint32_t frame; // which of the frames that wanted an ack it refuses
};

// The further lists that an operation can stand in.
struct ServingTag;
struct InOrder; // PostedReceives while it is posted, and a ReportOrder once it has started
struct ByContext;
struct BySource;

// In an Operation's flags: its context is a Compound, which hears of its end in place of the application.
constexpr uint64_t kIsPart = uint64_t{1} << 60;

// Something that is made of several operations, such as a collective.
class Compound {
public:
    virtual void end_part(const Operation& part, int error) noexcept = 0;

protected:
    ~Compound() = default;
};

// One call of the application, or one request of a peer, from its start to its one end.
struct Operation : Hook<>, Pooled, Hook<ServingTag>, Hook<InOrder>, Hook<ByContext>, Hook<BySource> {
    // Sends the operation's next frames and hands it on, or gives false if the link ran out of room. The
    // outbox calls it with the operation in no list.
    using Resume = bool (*)(Operation&);

    Role role;
    Step step = Step::idle;
    wire::Status status; // this side's or the peer's first failure
    Rts rts;
    bool launched;  // it counts in Flow::rma_launched
    bool for_peer;  // it counts in Flow::replies_owed
    bool withdrawn; // fi_cancel has asked the peer to drop its RTS
    bool ended;     // but it is not yet its turn to be reported
    int error;      // once it has `ended`
    uint64_t flags; // libfabric's, for the operation and for its completion
    void* context;
    Peer* peer; // of a posted receive: the one source that it takes, or null

private:
    union Payload {
        SendState send;
        ReceiveState receive;
        AtomicState atomic;
        RmaState rma;
        NackState nack;
    } payload_;

    static auto& checked(auto& payload, [[maybe_unused]] bool is_of_role) {
        assert(is_of_role);
        return payload;
    }

public:
    SendState& as_send() { return checked(payload_, role == Role::send).send; }
    ReceiveState& as_receive() { return checked(payload_, role == Role::receive).receive; }
    const ReceiveState& as_receive() const { return checked(payload_, role == Role::receive).receive; }
    AtomicState& as_atomic() { return checked(payload_, role == Role::atomic).atomic; }
    RmaState& as_rma() { return checked(payload_, role == Role::read || role == Role::write).rma; }
    NackState& as_nack() { return checked(payload_, role == Role::answer).nack; }
    uint64_t tag() const { return payload_.send.tag; } // of a send or a receive, whose payloads begin alike

    Buffer buffer;
    uint64_t data;              // remote CQ data
    size_t length;              // of the whole message, which a receive's buffer may truncate
    size_t moved;               // the bytes of the buffer that have been dealt with
    wire::Cookie remote_cookie; // the other side of its rendezvous
    ZeroCopy* zero_copy = nullptr;
    std::unique_ptr<gpu::Work> gpu_work; // until it is concluded
    Resume resume;

    // These keep their capacity from one use of the record to the next, so they stand outside the union.
    std::vector<Target> targets; // the payload of the RMA roles, and part of an atomic's
    std::vector<std::byte> copy; // injected data, atomic operands, or their result

    wire::Cookie cookie() const { return wire::Cookie(uint64_t{generation} << 32 | (index + 1)); }
    Compound& compound() const { return *static_cast<Compound*>(context); } // only with kIsPart
    bool is_request() const { return role <= Role::atomic; }
    bool is_queued() const { return step == Step::begin || step == Step::send_tail; }
    bool is_in_order() const { return Hook<InOrder>::linked(); }
    bool is_source() const { return role == Role::send || role == Role::write || role == Role::serve_read; }
    size_t wanted() const { return std::min(length, buffer.size()); }

    // Prepares a record for a transfer of that length. A posted receive has none until it is matched.
    Operation& start(size_t whole_length) {
        status = wire::Status::ok;
        rts = Rts::none;
        launched = for_peer = withdrawn = ended = false;
        length = whole_length;
        moved = 0;
        remote_cookie = wire::Cookie::none;
        return *this;
    }

    // It goes on with the protocol, but no longer touches its buffer, except by a transfer that has begun.
    void give_up_memory(wire::Status reason) noexcept {
        status = reason;
        if (gpu_work) gpu_work->stop();
    }

    // For FI_INJECT: the application's memory is free from here on.
    void keep_own_copy() {
        if (buffer.front().start == copy.data()) return;
        copy.resize(buffer.size());
        buffer.load_all(copy.data());
        buffer.assign(copy.data(), copy.size());
    }
};

static_assert(sizeof(Operation) <= 496, "each posted receive costs this much, so growth must be meant");

// Started operations that are reported in this order, whenever each of them ends.
using ReportOrder = List<Operation, InOrder>;

// A worker's operations. The pool grows, so that matching never waits for a record.
class Operations {
public:
    bool has_spare() const { return pool_.has_spare(); }
    // After these, one take() or one attach_zero_copy() cannot fail.
    void reserve() { pool_.reserve(); }
    void reserve_zero_copy() { zero_copies_.reserve(); }

    // Gives back what a burst has left unused, and says whether there was any.
    bool trim() noexcept {
        const bool trimmed = zero_copies_.trim();
        return pool_.trim() || trimmed;
    }

    Operation& take(Role role, uint64_t flags, void* context, Peer* peer) {
        Operation& operation = pool_.take();
        operation.role = role;
        operation.flags = flags;
        operation.context = context;
        operation.peer = peer;
        return operation;
    }

    void give_back(Operation& operation) {
        assert(!List<Operation>::holds(operation) && !operation.is_in_order() && !operation.zero_copy &&
               !operation.gpu_work);
        operation.step = Step::idle;
        pool_.give_back(operation);
    }

    // Null for a cookie that names no operation, or one that has ended.
    Operation* find(wire::Cookie cookie) const {
        return pool_.find(static_cast<uint32_t>(cookie) - 1, static_cast<uint64_t>(cookie) >> 32);
    }

    ZeroCopy& attach_zero_copy(Operation& operation) {
        assert(!operation.zero_copy);
        operation.zero_copy = &zero_copies_.take();
        operation.zero_copy->operation = &operation;
        operation.zero_copy->tentative = false;
        return *operation.zero_copy;
    }

    void drop_zero_copy(Operation& operation) {
        if (!operation.zero_copy) return;
        if (!operation.zero_copy->bounced) operation.zero_copy->release_leases();
        zero_copies_.give_back(*std::exchange(operation.zero_copy, nullptr));
    }

    List<Operation, ServingTag> serving; // peers' reads and writes that still use a region

private:
    Pool<Operation> pool_;
    Pool<ZeroCopy> zero_copies_;
};

// Holds an operation that is still being filled in. If that throws, the record goes back to its pool.
struct GiveBack {
    void operator()(Operation* operation) const { operations->give_back(*operation); }
    Operations* operations;
};
using NewOperation = std::unique_ptr<Operation, GiveBack>;

} // namespace ibx
