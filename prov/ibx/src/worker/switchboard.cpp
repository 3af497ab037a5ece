#include "worker/switchboard.h"

#include <deque>

#include "support/failure.h"

namespace ibx {
namespace {

constexpr size_t kMostOnHold = 1024; // for each context; callers that are refused ask again
constexpr size_t kRequestsPerServe = 64;

std::optional<uint8_t> context_called(const Request& request) try {
    return Hello::decode(request.greeting()).called_context;
} catch (const Failure&) {
    return std::nullopt;
}

} // namespace

struct Switchboard::Line {
    std::mutex mutex;
    std::deque<std::unique_ptr<Request>> on_hold;
    EventFd ringing; // while there are any
    bool closed = false;
};

class Switchboard::Extension final : public Listener {
public:
    Extension(std::shared_ptr<Line> line, const Address& address)
        : line_(std::move(line)), address_(address) {
        const std::lock_guard lock(line_->mutex);
        line_->closed = false;
    }
    ~Extension() override {
        const std::lock_guard lock(line_->mutex);
        line_->closed = true;
        line_->on_hold.clear();
    }

    Address address() const override { return address_; }
    int fd() const override { return line_->ringing.fd(); }

    std::unique_ptr<Request> next() noexcept override {
        const std::lock_guard lock(line_->mutex);
        if (line_->on_hold.empty()) {
            line_->ringing.clear();
            return nullptr;
        }
        std::unique_ptr<Request> request = std::move(line_->on_hold.front());
        line_->on_hold.pop_front();
        return request;
    }

private:
    const std::shared_ptr<Line> line_;
    const Address address_;
};

Switchboard::Switchboard(const Domain& domain, const Address& source, size_t contexts)
    : listeners_(domain.port(), source, domain.settings, watched_, domain.devices) {
    while (lines_.size() < contexts) lines_.push_back(std::make_shared<Line>());
    listeners_.start_watching();
    membership_.emplace(static_cast<Task&>(*this), watched_);
}

Switchboard::~Switchboard() = default;

void Switchboard::put_through(uint8_t context, PeerTable& to, const FdSet& watcher) {
    to.listeners.emplace(std::make_unique<Extension>(lines_[context], address()), listeners_, watcher);
}

void Switchboard::pass_on(std::unique_ptr<Request> request) {
    const std::optional<uint8_t> context = context_called(*request);
    if (!context) {
        gate_.screen(std::move(request)); // which refuses it, and says why
        return;
    }
    if (*context >= lines_.size()) return request->reject(Hello{.kind = Hello::Kind::refused}.encode());
    Line& line = *lines_[*context];
    const std::lock_guard lock(line.mutex);
    if (line.closed || line.on_hold.size() == kMostOnHold) return;
    line.on_hold.push_back(std::move(request));
    line.ringing.signal();
}

TimePoint Switchboard::serve(TimePoint now, bool) noexcept {
    for (size_t served = 0; served < kRequestsPerServe; ++served) {
        std::unique_ptr<Request> request = listeners_.next();
        if (!request) return listeners_.is_deaf() ? now + std::chrono::seconds(1) : kNever;
        try {
            pass_on(std::move(request));
        } catch (const std::exception& caught) {
            gate_.log.error("refused a connection request: ", caught.what());
        }
    }
    return now;
}

} // namespace ibx
