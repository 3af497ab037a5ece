#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "support/handles.h"
#include "support/list.h"
#include "support/long_copy.h"
#include "support/net/address.h"
#include "support/runtime.h"
#include "support/settings.h"
#include "support/statistics.h"
#include "support/text.h"

// What the protocol asks of a link: reliable, ordered frames, and zero-copy transfers where it has them.
// A link never calls upward. It and its connections are used under their worker's lock.
namespace ibx {

struct Device;
namespace gpu {
class Copy;
}

using Bytes = std::span<const std::byte>;

constexpr size_t kMaxGreeting = 50;          // the private data of a connect, an accept or a reject
constexpr size_t kMinFrame = 4096 + 512;     // every link carries frames this long
constexpr size_t kMaxFragments = 8;          // on each side of one transfer
constexpr size_t kMaxBouncedTransfer = 4096; // see Transfer::bounced
constexpr size_t kLongFill = 2048;           // see Connection::fill

// Above link/, a kind is only a label for statistics and the state dump.
enum class LinkKind : uint8_t { verbs, shm, proxy, self };
constexpr struct {
    const char* kind;
    const char* frames; // the statistic that counts them
} kLinkNames[] = {
    {"verbs", "verbs_frames"}, {"shm", "shm_frames"}, {"proxy", "proxy_frames"}, {"self", "self_frames"}};
constexpr size_t kLinkKinds = std::size(kLinkNames);

struct Fragment {
    uint64_t address;
    uint64_t length; // never 0
    uint32_t key;    // a local or a remote key, which only the device that made it can interpret
    uint32_t serial; // tells a remote key from the same number of an earlier registration
};

// Puts in `to`, which may be `from`, the fragments of at most `length` bytes from `offset` on.
inline std::span<Fragment> select_range(std::span<const Fragment> from, uint64_t offset, uint64_t length,
                                        Fragment* to) {
    size_t count = 0;
    for (const Fragment fragment : from) {
        const uint64_t skipped = std::min(offset, fragment.length);
        const uint64_t taken = std::min(fragment.length - skipped, length);
        offset -= skipped;
        length -= taken;
        if (taken > 0) to[count++] = {fragment.address + skipped, taken, fragment.key, fragment.serial};
    }
    return {to, count};
}

// One zero-copy move between local and remote memory. Both sides have the same total length, but their
// fragments need not line up. The caller keeps it alive until its event, or until the connection closes.
struct Transfer : Hook<Transfer> {
    enum class Direction : uint8_t { read, write };

    Direction direction;
    bool tentative; // its key may be stale, or it may have a trailer; the caller can do it by frames instead
    bool bounced; // the local side has no keys, so a bounce buffer stands in; up to kMaxBouncedTransfer bytes
    bool visible; // a write is finished only when the target's CPU can see it
    bool quiet;   // nobody is waiting, so the event may come late (at the latest through service())
    bool more;    // as FrameFlags::more
    bool once;    // the target may use a write's data at any moment, so none of it may land a second time
    uint8_t local_count;
    uint8_t remote_count;
    Fragment local[kMaxFragments];
    Fragment remote[kMaxFragments];

    // Set by the link. FI_EOPNOTSUPP means that the data must go by frames instead; the fragments of a write
    // `once` are then those that have not landed. FI_EACCES is the peer's refusal of a key or a range.
    // FI_ECONNABORTED is for a write `once` that may have landed.
    int error;
    // Only of one that is `tentative`. See Connection::mark_trailer().
    enum class Trailer : uint8_t { none, sent, arrived } trailer;
    uint32_t trailer_number;
    uint64_t link_state[5]; // the link's own, with its Hook

    uint64_t size() const {
        uint64_t bytes = 0;
        for (const Fragment& fragment : std::span(remote, remote_count)) bytes += fragment.length;
        return bytes;
    }
};

struct FrameFlags {
    bool more = false;    // more follows at once; the doorbell may wait for it, or for the next poll()
    bool confirm = false; // report a `confirmed` event; only with Confirmation::on_request
};

// A frame that is built before the link is asked for room.
struct ShortFrame {
    uint64_t headroom; // the link's own
    std::byte bytes[88];
    size_t size; // at least 16
};

// How the sender learns that a frame has reached the peer.
enum class Confirmation : uint8_t { at_commit, on_request, never };

// Valid from the `up` event on.
struct ConnectionTraits {
    LinkKind kind;
    Confirmation confirmation;
    bool has_descriptors; // a peer may be able to use the fragments that this side names
    bool can_read;
    bool can_write;          // only where the target can revoke it, so never by pid
    bool checks_keys;        // transfers are checked against remote keys with no help from the peer's process
    bool learns_keys;        // and a revoked key stops them at once, and costs no transfer but its own
    bool copies_when_polled; // poll() moves the data of a transfer, as there is no adapter to do it
    bool measures_copies;    // chooses_zero_copy() knows which is faster, also within the eager limit
    uint32_t max_frame;      // at least kMinFrame; the same both ways
    uint32_t stream_frame;   // the best frame size for a message of a few; from kMinFrame to max_frame
    uint32_t eager_limit;    // the default of FI_IBX_EAGER_LIMIT
    size_t direct_limit;     // the default of FI_IBX_DIRECT_LIMIT

    // How much of a message goes in each frame that has a header of this size. The receiver waits for the
    // first frame, but each costs a fixed time, so only a message of many takes the largest. Those carry
    // whole cache lines, which keeps the alignment of the copies the same.
    size_t piece_size(size_t length, size_t header_size) const {
        constexpr size_t kManyFrames = 4, kLine = 64;
        const size_t usual = stream_frame - header_size;
        if (length < kManyFrames * max_frame) return usual;
        return std::max(usual, (max_frame - header_size) / kLine * kLine);
    }
};

// Why a connection went down. The link does not log it.
struct Fault {
    // FI_ECONNREFUSED: nobody listens, or the peer rejected. FI_EAGAIN: its backlog is full.
    // FI_EHOSTUNREACH, FI_ETIMEDOUT: no route or no answer. FI_ECONNRESET: the peer closed or died.
    // EPROTO: it broke the link's rules. Anything else is a local failure.
    int code = 0;
    std::string reason; // the cause, and the remedy if there is one

    [[gnu::noinline]] void set(int error, const auto&... words) noexcept {
        code = error;
        try {
            reason = concat(words...);
        } catch (const std::bad_alloc&) {
            reason.clear(); // the error code still reports it
        }
    }
};

class Dormant;

class Connection {
public:
    // Room for a frame of `size` bytes, 8-byte aligned, to fill and commit() at once. Null when the
    // frame cannot go now; one `writable` event then follows when it is worth trying again.
    virtual std::byte* reserve(size_t size) noexcept = 0;
    virtual void commit(FrameFlags flags) noexcept = 0;

    // reserve(), a copy and commit() in one call. False where reserve() gives null.
    [[gnu::noinline]] virtual bool send(ShortFrame& frame) noexcept {
        std::byte* room = reserve(frame.size);
        if (!room) return false;
        std::memcpy(room, frame.bytes, frame.size);
        commit({});
        return true;
    }

    // Copies out kLongFill bytes or more of a frame's payload, which belongs to a message of that length.
    [[gnu::noinline]] virtual void drain(std::byte* to, Bytes payload, size_t /*length*/) noexcept {
        copy_long(to, payload.data(), payload.size());
    }

    // Asked once for each message of that length that could go either way. A link that measures which is
    // faster may sometimes choose the other, to learn its cost.
    virtual bool chooses_zero_copy(size_t /*length*/) noexcept { return true; }

    // Copies payload into the reserved frame, in the way that suits its reader. Below kLongFill bytes a plain
    // memcpy is faster.
    [[gnu::noinline]] virtual void fill(std::byte* to, const std::byte* from, size_t size) noexcept {
        copy_long(to, from, size);
    }

    // Always accepts. Transfers start in order, and no frame passes a write that has had its event.
    virtual void start(Transfer& transfer) noexcept = 0;

    // Only where DeviceTraits::is_local. A GPU is making the transfer's copy, so the link only reports its
    // end, and whether the peer has held on to its memory for that long.
    virtual void watch_gpu_copy(Transfer& /*transfer*/, gpu::Copy& /*copy*/) noexcept {}

    // Whether a write that a break interrupts goes on from where it stopped, unless an adapter is removed.
    virtual bool resumes_writes() noexcept { return false; }

    // A trailer is a frame that follows a tentative write at once, and says that it has landed. Ask
    // takes_trailer() before start(), and call mark_trailer() right after the frame. If the frame could come
    // to arrive without the write, the link blanks its last 8 bytes, and sets Transfer::trailer to `none`.
    virtual bool takes_trailer(const Transfer& /*write*/) const noexcept { return false; }
    virtual void mark_trailer(Transfer& /*write*/) noexcept {}

    // Whether all that was committed would reach the peer even if this side closed now. Calling it makes the
    // link ask for any confirmation that is missing.
    virtual bool drained() noexcept = 0;

    // Whether the peer's silence may be that of the path, which the link waits for within
    // FI_IBX_PEER_TIMEOUT.
    virtual bool awaits_path() noexcept { return false; }

    // Whether its request has yet to leave, because many others are ahead of it.
    virtual bool awaits_turn() const { return false; }

    // There is a sign that the peer has died. A link that would be slow to notice that finds out now.
    virtual void check_on_peer() noexcept {}

    // For an owner that expects nothing of the peer. Unless it gives null, this connection is gone, as after
    // close(), and the peer notices nothing. A link that has more than a few counts to keep gives null.
    virtual Dormant* fall_dormant() noexcept { return nullptr; }
    // Whether that is worth trying now, so that the owner prepares nothing in vain.
    virtual bool may_fall_dormant() noexcept { return false; }

    // On return the link has let go of every Transfer and its memory, the peer can write here no more, and
    // `owner` is null. The object stays valid for the batch of events in hand, and the link then frees it.
    virtual void close() noexcept = 0;

    virtual Bytes greeting() const = 0; // from the peer's accept or reject; empty if neither came
    virtual Address local_address() const = 0;
    virtual std::string describe() const = 0; // state, credits and queues, as lines of "name=value ..."

    void* owner = nullptr;
    const Device* device = nullptr; // set by LinkSet, and kept through dormancy
    bool expects_end = false; // set by the owner: the peer has said goodbye, so a break is not worth mending
    bool by_guess = false;    // the link dialled another address of the host, so a stranger may have answered
    ConnectionTraits traits{};
    Fault fault;

protected:
    ~Connection() = default;
};

struct ConnectionCloser {
    void operator()(Connection* connection) const { connection->close(); }
};
using ConnectionHandle = std::unique_ptr<Connection, ConnectionCloser>;

// The little that a link keeps of a quiet connection. It costs no time, as nobody watches its peer.
class Dormant {
public:
    // Each is the end of this object. wake() gives the connection, which is up. If it throws bad_alloc,
    // nothing has changed.
    virtual ConnectionHandle wake() = 0;
    virtual void close() noexcept = 0;

    // When the peer stirs, the link reports `woken` for a connection with this owner, ahead of its other
    // events. wake() then gives that very connection, and cannot fail.
    void* owner = nullptr;

protected:
    ~Dormant() = default;
};

// For each connection: `up`, then the others in order, and `down` last. All frames that reached this
// side come before `down`. A connection that never came up has only `down`.
struct LinkEvent {
    // A notice is a frame of the link's own, which its caller never sees.
    enum class Kind : uint8_t { frame, transferred, confirmed, writable, up, down, woken, notice };

    Connection* connection;
    union {
        const std::byte* frame; // valid until the next poll(); the peer may be able to change it
        Transfer* transfer;
    };
    uint32_t size; // the frame's length, or how many more frames are confirmed
    Kind kind;
};

// A peer's connection request. Destroying it unanswered refuses it.
class Request {
public:
    virtual ~Request() = default;
    virtual LinkKind kind() const = 0;
    virtual bool is_local() const { return false; } // as DeviceTraits::is_local
    virtual Bytes greeting() const = 0;
    virtual Address local_address() const = 0; // what the peer dialled
    virtual Address remote_address() const = 0;
    virtual void reject(Bytes greeting) noexcept = 0;
};

// Belongs to no link, because a passive endpoint has no domain. A Request may outlive its listener.
class Listener {
public:
    virtual ~Listener() = default;
    virtual Address address() const = 0; // with the port that it got
    virtual int fd() const = 0;          // readable when a caller has come
    // From watch() until unwatch(), `watcher` gives `note` whenever next() may have something.
    virtual void watch(const FdSet& watcher, void* note) { watcher.add(fd(), note); }
    virtual void unwatch(const FdSet& watcher) noexcept { watcher.remove(fd()); }
    // Never blocks. Null when nothing is waiting. Logs and drops requests that it cannot serve.
    virtual std::unique_ptr<Request> next() noexcept = 0;
    // Its adapter has gone, or a port is taken. Each next() tries to listen again, so call that now and then.
    virtual bool is_deaf() const { return false; }
    virtual bool is_local() const { return false; } // as DeviceTraits::is_local
};

// One worker's queues on one device.
class Link {
public:
    virtual ~Link() = default;

    // Makes one attempt, which ends in `up` or `down`; retries and deadlines are the caller's. Gives
    // null if this link can tell at once that `remote` is not there. Both calls throw Failure, and
    // both greetings are non-empty. If `local` has port 0, the link picks one.
    virtual ConnectionHandle connect(const Address& local, const Address& remote, Bytes greeting) = 0;
    virtual ConnectionHandle accept(std::unique_ptr<Request> request, Bytes greeting) = 0;

    // Says whether it has told the caller to ask again in a way that costs this side less. accept() serves a
    // request also without this.
    virtual bool redirect(Request& /*request*/) noexcept { return false; }

    // Releases the last batch of events, rings any doorbell that `more` held back, and gives the next batch.
    // The batch stays as it is through every other call. An empty one after arm() or service() means that
    // nothing is waiting. At other times a link may look at its quiet queues only in one poll of a few.
    virtual std::span<const LinkEvent> poll() noexcept = 0;

    // Clears wake_fd() and makes it readable as soon as anything new is there for poll(). What came
    // before need not wake it, so the caller polls once more. Only arm() ever clears it.
    virtual void arm() noexcept = 0;
    virtual int wake_fd() const = 0;

    // Handles connection and adapter events and timers, and says when it next must run. It runs also
    // whenever service_fd() is readable, and at least once a second. A poll() follows each call.
    virtual TimePoint service(TimePoint now) noexcept = 0;
    virtual int service_fd() const = 0;

    virtual void report(Statistics& statistics) const = 0;
    virtual std::string describe() const { return {}; } // whole lines for the state dump
};

} // namespace ibx
