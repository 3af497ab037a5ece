#include "link/self/self_link.h"

#include <array>
#include <cstring>

#include "link/gpu_copies.h"
#include "support/handles.h"

namespace ibx {
namespace {

constexpr size_t kFrameSize = 8192;
constexpr size_t kBatchBytes = 4 * kFrameSize;
constexpr size_t kBatchFrames = 64;

void copy_fragments(const Fragment* to, const Fragment* from, size_t from_count) {
    size_t filled = 0;
    for (const Fragment& source : std::span(from, from_count)) {
        for (size_t taken = 0; taken < source.length;) {
            const size_t size = std::min(source.length - taken, to->length - filled);
            std::memmove(reinterpret_cast<void*>(to->address + filled),
                         reinterpret_cast<void*>(source.address + taken), size);
            taken += size;
            filled += size;
            if (filled < to->length) continue;
            ++to;
            filled = 0;
        }
    }
}

class SelfConnection;
struct Owned;

// What the connections of one link share. Only those in `ready` are polled, so idle ones cost nothing.
struct SelfResources {
    WakeEvent wake_event;
    List<SelfConnection, Owned> open;
    List<SelfConnection, Owned> closed; // the next poll frees them
    List<SelfConnection> ready;
};

class SelfConnection final : public Connection, public Hook<>, public Hook<Owned> {
public:
    static constexpr size_t kMostEvents = 2 * kBatchFrames + GpuCopies::kMostPerPoll + 2;

    SelfConnection(SelfResources& link, const Address& address, Bytes greeting)
        : link_(link), address_(address), greeting_(greeting.begin(), greeting.end()) {
        traits = {.kind = LinkKind::self,
                  .confirmation = Confirmation::at_commit,
                  .has_descriptors = true,
                  .can_read = true,
                  .copies_when_polled = true,
                  .max_frame = kFrameSize,
                  .stream_frame = kFrameSize,
                  .eager_limit = 2 * kFrameSize};
        frames_.reserve(kBatchFrames);
        link_.open.push_back(*this);
        mark_ready();
    }

    std::byte* reserve(size_t size) noexcept override {
        if (frames_.size() == kBatchFrames || used_ + size > kBatchBytes) {
            writable_owed_ = true;
            return nullptr;
        }
        reserved_ = {&arenas_[filling_][used_], size};
        return &arenas_[filling_][used_];
    }

    void commit(FrameFlags) noexcept override {
        frames_.push_back(reserved_);
        used_ += (reserved_.size() + 7) / 8 * 8;
        mark_ready();
    }

    void start(Transfer& transfer) noexcept override {
        transfers_.push_back(transfer);
        mark_ready();
    }

    void watch_gpu_copy(Transfer& transfer, gpu::Copy& copy) noexcept override {
        gpu_copies_.add(transfer, copy);
        mark_ready();
    }

    bool drained() noexcept override { return frames_.empty(); }

    void close() noexcept override {
        owner = nullptr;
        Hook<>::unlink();
        link_.closed.move_to_back(*this);
        while (!transfers_.empty()) transfers_.pop_front();
        gpu_copies_.abandon();
    }

    Bytes greeting() const override { return greeting_; }
    Address local_address() const override { return address_; }
    std::string describe() const override { return concat("frames_waiting=", frames_.size()); }

    void collect(std::vector<LinkEvent>& events) {
        using enum LinkEvent::Kind;
        if (!std::exchange(up_reported_, true)) events.push_back({this, {}, 0, up});
        for (const Bytes bytes : frames_)
            events.push_back({this, {bytes.data()}, uint32_t(bytes.size()), frame});
        for (size_t i = 0; i < kBatchFrames && !transfers_.empty(); ++i) {
            Transfer& read = transfers_.pop_front();
            copy_fragments(read.local, read.remote, read.remote_count);
            read.error = 0;
            events.push_back({this, {.transfer = &read}, 0, transferred});
        }
        gpu_copies_.take_ended([&](Transfer& copy) {
            events.push_back({this, {.transfer = &copy}, 0, transferred});
        });
        if (std::exchange(writable_owed_, false)) events.push_back({this, {}, 0, writable});
        frames_.clear();
        filling_ ^= 1;
        used_ = 0;
        if (!transfers_.empty() || gpu_copies_.busy()) mark_ready();
    }

private:
    void mark_ready() {
        if (!Hook<>::linked()) link_.ready.push_back(*this);
        link_.wake_event.signal();
    }

    SelfResources& link_;
    Address address_;
    std::vector<std::byte> greeting_;
    alignas(8) std::array<std::byte, kBatchBytes> arenas_[2]; // one fills while the other is being read
    unsigned filling_ = 0;
    size_t used_ = 0;
    Bytes reserved_;
    std::vector<Bytes> frames_;
    List<Transfer, Transfer> transfers_;
    GpuCopies gpu_copies_;
    bool up_reported_ = false;
    bool writable_owed_ = false;
};

class SelfLink final : public Link {
public:
    ~SelfLink() override {
        for (SelfConnection& connection : shared_.open) connection.close();
        delete_all(shared_.closed);
    }

    ConnectionHandle connect(const Address& local, const Address&, Bytes greeting) override {
        events_.reserve(
            2 * SelfConnection::kMostEvents); // only the first call moves it, when no batch is in hand
        return ConnectionHandle(new SelfConnection(shared_, local, greeting));
    }

    ConnectionHandle accept(std::unique_ptr<Request>, Bytes) override { return nullptr; }

    std::span<const LinkEvent> poll() noexcept override {
        delete_all(shared_.closed);
        events_.clear();
        // A connection is collected at most once, since a second time would reuse the arena whose frames this
        // batch holds.
        const SelfConnection* const last = shared_.ready.last();
        while (last && events_.size() <= SelfConnection::kMostEvents) {
            SelfConnection& connection = shared_.ready.pop_front();
            connection.collect(events_);
            if (&connection == last) break;
        }
        return events_;
    }

    void arm() noexcept override { shared_.wake_event.arm(); }
    int wake_fd() const override { return shared_.wake_event.fd(); }
    TimePoint service(TimePoint) noexcept override { return kNever; }
    int service_fd() const override { return -1; }
    void report(Statistics&) const override {}

private:
    SelfResources shared_;
    std::vector<LinkEvent> events_;
};

} // namespace

Device open_self_device() {
    return {{.kind = LinkKind::self, .is_local = true}, [] { return std::make_unique<SelfLink>(); }};
}

} // namespace ibx
