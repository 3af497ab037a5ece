// No library: the receiver copies each message from the sender's GPU memory, which it has mapped by CUDA IPC.
// Counters in shared memory say what has been sent and taken. There is no matching and no header, and a
// message from host memory is only a signal, whose bytes stay behind.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <deque>
#include <stdexcept>
#include <system_error>

#include "transport/cuda.h"
#include "transport/transport.h"

namespace ibx::bench {
namespace {

constexpr size_t kMostInFlight = 256;

// What one side has sent. The peer writes only `taken`.
struct Outbox {
    alignas(128) std::atomic<uint64_t> sent;
    std::atomic<uint64_t> signalled;
    std::array<size_t, kMostInFlight> offsets;
    alignas(128) std::atomic<uint64_t> taken;
};

struct Address {
    pid_t process;
    int outbox_file;
    cuda::IpcHandle memory;
};

void check(const char* what, bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

Outbox* map_outbox(int file) {
    check("opening shared memory", file >= 0 && ftruncate(file, sizeof(Outbox)) == 0);
    void* shared = mmap(nullptr, sizeof(Outbox), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check("mmap", shared != MAP_FAILED);
    return static_cast<Outbox*>(shared);
}

[[noreturn]] bool unsupported() { throw std::logic_error("a bare IPC copy has only plain messages"); }

// A program has one, which lasts as long as its process.
class CopyEndpoint final : public Endpoint {
public:
    explicit CopyEndpoint(Bytes memory) : memory_(memory) {
        CUDA_MUST(cuStreamCreate, &stream_, cuda::kStreamNonBlocking);
    }

    ~CopyEndpoint() override { CUDA_TRY(cuIpcCloseMemHandle, peers_memory_); }

    std::string address() override {
        Address own{getpid(), file_};
        CUDA_MUST(cuIpcGetMemHandle, &own.memory, as_cuda_pointer(memory_.data()));
        return pack(own);
    }

    void connect(const std::string& address) override {
        const auto peer = unpack<Address>(address);
        const std::string path =
            "/proc/" + std::to_string(peer.process) + "/fd/" + std::to_string(peer.outbox_file);
        peers_ = map_outbox(open(path.c_str(), O_RDWR | O_CLOEXEC));
        CUDA_MUST(cuIpcOpenMemHandle_v2, &peers_memory_, peer.memory, cuda::kIpcEnablePeerAccess);
    }

    bool try_send(Bytes message, Tag /*tag*/, SendMode /*mode*/) override {
        if (!is_on_gpu(message)) {
            ++own_->signalled;
            return true;
        }
        if (pending_transmits_ == kMostInFlight) return false;
        own_->offsets[sent_ % kMostInFlight] = message.data() - memory_.data();
        own_->sent.store(++sent_, std::memory_order_release);
        ++pending_transmits_;
        return true;
    }

    bool try_receive(Bytes buffer, Tag /*tag*/) override {
        if (is_on_gpu(buffer)) {
            posted_.push_back(buffer);
        } else {
            ++signals_expected_;
        }
        ++pending_receives_;
        return true;
    }

    void progress() override {
        for (; !posted_.empty() && started_ < peers_->sent; ++started_, posted_.pop_front()) {
            const cuda::Pointer source = peers_memory_ + peers_->offsets[started_ % kMostInFlight];
            const Bytes sink = posted_.front();
            CUDA_MUST(cuMemcpyAsync, as_cuda_pointer(sink.data()), source, sink.size(), stream_);
        }
        if (taken_ < started_ && is_stream_idle()) {
            taken_ = started_;
            peers_->taken.store(taken_, std::memory_order_release);
        }
        const uint64_t signals_due =
            signals_expected_ - std::min(signals_expected_, peers_->signalled.load());
        pending_receives_ = posted_.size() + (started_ - taken_) + signals_due;
        pending_transmits_ = sent_ - own_->taken;
    }

    std::string expose() override { unsupported(); }
    void attach(const std::string& /*window*/) override { unsupported(); }
    bool try_gather(Fragments /*message*/, Tag /*tag*/) override { return unsupported(); }
    bool try_scatter(Fragments /*buffer*/, Tag /*tag*/) override { return unsupported(); }
    bool try_write(Bytes /*source*/, size_t /*offset*/) override { return unsupported(); }
    bool try_read(Bytes /*sink*/, size_t /*offset*/) override { return unsupported(); }
    bool try_fetch_add(const uint64_t& /*addend*/, uint64_t& /*previous*/, size_t /*offset*/) override {
        return unsupported();
    }

private:
    bool is_on_gpu(Bytes bytes) const {
        return as_cuda_pointer(bytes.data()) - as_cuda_pointer(memory_.data()) < memory_.size();
    }

    bool is_stream_idle() const {
        const cuda::Result result = CUDA_TRY(cuStreamQuery, stream_);
        if (result != cuda::kErrorNotReady) check_cuda("a copy", result);
        return result == cuda::kSuccess;
    }

    Bytes memory_;
    int file_ = memfd_create("outbox", MFD_CLOEXEC);
    Outbox* own_ = map_outbox(file_);
    Outbox* peers_ = nullptr;
    cuda::Pointer peers_memory_ = 0;
    cuda::Stream stream_ = nullptr;
    std::deque<Bytes> posted_; // whose copies have not started
    uint64_t sent_ = 0, started_ = 0, taken_ = 0, signals_expected_ = 0;
};

class CopyTransport final : public Transport {
public:
    explicit CopyTransport(Bytes memory) : memory_(memory) {}

    bool supports(Feature feature) const override { return feature == Feature::Messages; }
    std::unique_ptr<Endpoint> open_endpoint() override { return std::make_unique<CopyEndpoint>(memory_); }

private:
    Bytes memory_;
};

} // namespace

std::string library_version() { return "a bare IPC copy"; }

std::unique_ptr<Transport> open_transport(const TransportOptions& options, Bytes memory) {
    if (options.memory != Memory::Cuda) throw std::invalid_argument("a bare IPC copy needs --memory=cuda");
    return std::make_unique<CopyTransport>(memory);
}

} // namespace ibx::bench
