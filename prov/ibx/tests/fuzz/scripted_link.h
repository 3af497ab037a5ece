#pragma once

#include "input.h"
#include "link/device.h"
#include "memory/registration_cache.h"
#include "wire/hello.h"

namespace ibx::fuzz {

// One connection whose peer is the fuzzer. It swallows what is sent, and moves no data.
class ScriptedLink final : public Link, public Connection {
public:
    static inline ScriptedLink* current = nullptr;

    ScriptedLink() {
        current = this;
        traits = {.kind = LinkKind::shm,
                  .confirmation = Confirmation::never,
                  .has_descriptors = true,
                  .can_read = true,
                  .can_write = true,
                  .copies_when_polled = true,
                  .max_frame = kMinFrame,
                  .stream_frame = kMinFrame,
                  .eager_limit = 2 * kMinFrame,
                  .direct_limit = 64};
    }

    void deliver(LinkEvent::Kind kind, Bytes frame = {}) {
        next_ = {this, {frame.data()}, uint32_t(frame.size()), kind};
    }

    void reject(const Hello& answer) {
        greeting_ = answer.encode();
        fault.code = FI_ECONNREFUSED;
        deliver(LinkEvent::Kind::down);
    }

    void finish_transfer(int error) {
        if (transfers_.empty()) return;
        Transfer& transfer = transfers_.pop_front();
        transfer.error = error;
        next_ = {this, {.transfer = &transfer}, 0, LinkEvent::Kind::transferred};
    }

    void break_off(int error) {
        greeting_.clear();
        fault.code = error;
        deliver(LinkEvent::Kind::down);
    }

    const Transfer* open_transfer() const { return transfers_.first(); }
    Bytes last_frame() const { return outgoing_; }

    // The peer stirs while the connection is dormant.
    void stir() {
        owner = record_.owner;
        deliver(LinkEvent::Kind::woken);
    }

    size_t room = SIZE_MAX; // in frames
    bool stays_awake = false;
    bool fails_to_wake = false; // for want of memory
    bool is_dormant = false;

    std::byte* reserve(size_t size) noexcept override {
        if (room == 0) return nullptr;
        --room;
        outgoing_ = std::vector<std::byte>(size); // exact, so that the sanitizer sees an overrun
        expect(size <= traits.max_frame, "a frame fits the link");
        return outgoing_.data();
    }
    void commit(FrameFlags) noexcept override {}
    void start(Transfer& transfer) noexcept override { transfers_.push_back(transfer); }
    void watch_gpu_copy(Transfer& transfer, gpu::Copy& copy) noexcept override {
        copy.await();
        start(transfer);
    }
    bool drained() noexcept override { return true; }
    bool may_fall_dormant() noexcept override { return true; }
    Dormant* fall_dormant() noexcept override {
        if (stays_awake) return nullptr;
        close();
        is_dormant = true;
        return &record_;
    }
    void close() noexcept override {
        owner = nullptr;
        while (!transfers_.empty()) transfers_.pop_front();
    }
    Bytes greeting() const override { return greeting_; }
    Address local_address() const override { return {}; }
    std::string describe() const override { return {}; }

    ConnectionHandle connect(const Address&, const Address& remote, Bytes) override {
        Hello welcome;
        welcome.kind = Hello::Kind::welcome;
        welcome.name = remote;
        greeting_ = welcome.encode();
        fault = {};
        return ConnectionHandle(this);
    }
    ConnectionHandle accept(std::unique_ptr<Request>, Bytes) override { return nullptr; }
    std::span<const LinkEvent> poll() noexcept override {
        if (!next_) return {};
        batch_ = *std::exchange(next_, std::nullopt);
        return {&batch_, 1};
    }
    void arm() noexcept override {}
    int wake_fd() const override { return -1; }
    TimePoint service(TimePoint) noexcept override { return kNever; }
    int service_fd() const override { return -1; }
    void report(Statistics&) const override {}

private:
    struct Record final : Dormant {
        explicit Record(ScriptedLink& its_link) : link(its_link) {}
        ConnectionHandle wake() override {
            if (link.fails_to_wake) throw std::bad_alloc();
            link.is_dormant = false;
            return ConnectionHandle(&link);
        }
        void close() noexcept override {
            link.is_dormant = false;
            link.close();
        }

        ScriptedLink& link;
    };

    Record record_{*this};
    std::optional<LinkEvent> next_;
    LinkEvent batch_{};
    std::vector<std::byte> outgoing_;
    std::vector<std::byte> greeting_;
    List<Transfer, Transfer> transfers_;
};

class ScriptedDevice final : Registrar {
public:
    // A test sets these before it opens a domain.
    static inline bool needs_registration = false;
    static inline bool refuses_registration = false;
    static constexpr AdapterKeys kKeys{.local = 11, .remote = 22};

    static Device open(const Settings& settings) {
        static ScriptedDevice registrar;
        const auto cache = std::make_shared<RegistrationCache>(static_cast<Registrar&>(registrar),
                                                               Placement(), settings, CacheLimits{});
        return {{.kind = LinkKind::shm, .is_local = true},
                [cache] { return std::make_unique<ScriptedLink>(); },
                needs_registration ? cache.get() : nullptr};
    }

private:
    Pin pin(void* start, size_t, Access, uint64_t) noexcept override {
        return refuses_registration ? Pin{.error = EFAULT} : Pin{start, kKeys};
    }
    void unpin(void*) noexcept override {}
};

class ScriptedDriver final : public Driver {
    std::vector<Port> ports(const Settings&) const override { return {}; }
    Device open(const Port&, const Settings& settings) const override {
        return ScriptedDevice::open(settings);
    }
    std::unique_ptr<Listener> listen(const Address&, const Settings&) const override { return nullptr; }
};

} // namespace ibx::fuzz

// A program includes this file once, and then has no other link.
namespace ibx {

const Driver& shm_driver() {
    static const fuzz::ScriptedDriver driver;
    return driver;
}
const Driver& verbs_driver() { return shm_driver(); }
const Driver& proxy_driver() { return shm_driver(); }

} // namespace ibx
