#include "memory/gpu/ipc.h"

#include <bit>
#include <map>
#include <thread>
#include <unordered_map>

#include "memory/gpu/cuda.h"
#include "support/failure.h"
#include "support/log.h"
#include "support/runtime.h"
#include "support/threads/fork.h"
#include "support/threads/thread.h"

namespace ibx::gpu {
namespace {

constexpr size_t kMostHandlesKept = 4096;
constexpr std::chrono::seconds kSweepInterval{1};

// This process's own allocations, as peers know them.
struct Handles {
    const uint64_t process = random_bits();
    std::mutex mutex;
    std::unordered_map<uint64_t, cuda::IpcHandle> by_id;
};

// A peer's allocation in one context of this process. One that could not be opened is empty.
class PeerMapping {
public:
    PeerMapping(const cuda::Resources& resources, const Export& its_source)
        : source(its_source), resources_(resources) {}
    PeerMapping(const PeerMapping&) = delete;

    ~PeerMapping() try {
        if (!start_ || !resources_.is_alive()) return;
        const cuda::Current current(resources_.context);
        cuda::driver().close_ipc_handle(start_);
    } catch (const std::exception&) {
        return; // the context is broken, and takes the mapping with it
    }

    // With the context current. Throws Failure.
    void open() {
        cuda::Pointer opened = 0, first = 0;
        size_t size = 0;
        cuda::driver().open_ipc_handle(&opened, std::bit_cast<cuda::IpcHandle>(source.handle),
                                       cuda::kIpcEnablePeerAccess);
        start_ = opened;
        if (cuda::driver().get_range.attempt(&first, &size, start_) == cuda::kSuccess)
            size_ = std::min<size_t>(source.size, first + size - start_);
    }

    bool is_open() const { return start_; }
    bool is_of(const Export& other) const { return source.id == other.id && source.handle == other.handle; }
    // 0 unless the driver's own bounds cover the range.
    cuda::Pointer address_of(uint64_t offset, size_t size) const {
        return start_ && offset <= size_ && size <= size_ - offset ? start_ + offset : 0;
    }

    const Export source;
    bool was_used = true; // since the last sweep

private:
    const cuda::Resources& resources_;
    cuda::Pointer start_ = 0;
    size_t size_ = 0;
};

class PeerMappings {
public:
    // With the context current.
    std::shared_ptr<PeerMapping> find_or_open(const cuda::Resources& resources, const Export& source) {
        const std::lock_guard lock(mutex_);
        const Key key{source.process, source.start, resources.id};
        for (const Index* index : {&open_, &refused_}) {
            const auto known = index->find(key);
            if (known == index->end() || !known->second->is_of(source)) continue;
            // A refusal is left to expire, so that it is tried again now and then.
            known->second->was_used |= known->second->is_open();
            return known->second;
        }
        if (!is_swept_) start_thread("ibx gpu", [this] { sweep_while_any(); });
        is_swept_ = true;
        close_overlapped(source);
        auto mapping = std::make_shared<PeerMapping>(resources, source);
        open(*mapping);
        Index& index = mapping->is_open() ? open_ : refused_;
        return index[key] = std::move(mapping);
    }

    // Says whether any are left. Closing may wait for running kernels, so it comes after the lock.
    bool close_idle(bool even_if_used) {
        Index closing;
        const std::lock_guard lock(mutex_);
        for (Index* index : {&open_, &refused_}) {
            for (auto next = index->begin(); next != index->end();) {
                const auto entry = next++;
                const bool was_used = std::exchange(entry->second->was_used, false) && !even_if_used;
                if (!was_used && entry->second.use_count() == 1) closing.insert(index->extract(entry));
            }
        }
        const bool any_left = !open_.empty() || !refused_.empty();
        if (!even_if_used) is_swept_ = any_left;
        return any_left;
    }

private:
    using Key = std::tuple<uint64_t, uint64_t, unsigned long long>; // process, start and context
    using Index = std::map<Key, std::shared_ptr<PeerMapping>>;

    void sweep_while_any() {
        do {
            std::this_thread::sleep_for(kSweepInterval);
        } while (close_idle(false));
    }

    // What lay at those addresses has been freed, and the driver opens no successor while it is mapped.
    void close_overlapped(const Export& source) {
        for (auto after = open_.lower_bound({source.process, source.start + source.size, 0});
             after != open_.begin();) {
            const auto entry = std::prev(after);
            const Export& old = entry->second->source;
            if (old.process != source.process || old.start + old.size <= source.start) return;
            after = entry->second->is_of(source) ? entry : open_.erase(entry);
        }
    }

    // Small allocations share blocks, so a stale mapping can be in the way without overlapping.
    void open(PeerMapping& mapping) {
        do {
            try {
                return mapping.open();
            } catch (const Failure& failure) {
                log::info("cannot map a peer's GPU memory, so it may be staged: ", failure.what());
            }
        } while (close_unused_of(mapping.source.process));
    }

    // Says whether there were any.
    bool close_unused_of(uint64_t process) {
        const size_t before = open_.size();
        for (auto next = open_.lower_bound({process, 0, 0});
             next != open_.end() && next->second->source.process == process;)
            next = next->second.use_count() == 1 ? open_.erase(next) : std::next(next);
        return open_.size() < before;
    }

    std::mutex mutex_;
    Index open_, refused_;
    bool is_swept_ = false;
};

class StreamCopy final : public Copy {
public:
    // With the context current, as for begin().
    StreamCopy(cuda::Resources& resources, std::shared_ptr<PeerMapping> mapping)
        : resources_(resources), mapping_(std::move(mapping)), event_(resources.take_event()) {}

    ~StreamCopy() override {
        await();
        resources_.give_back(event_);
    }

    void begin(std::byte* to, cuda::Pointer from, size_t size) {
        cuda::driver().copy(cuda::pointer_to(to), from, size, resources_.polled);
        result_ = cuda::kErrorNotReady;
        cuda::driver().record_event(event_, resources_.polled);
        is_recorded_ = true;
    }

    bool has_ended() noexcept override {
        const cuda::OutsideCapture outside_capture;
        if (is_pending()) result_ = cuda::driver().query_event.attempt(event_);
        return result_ != cuda::kErrorNotReady;
    }

    void await() noexcept override {
        const cuda::OutsideCapture outside_capture;
        if (!is_pending()) return;
        result_ =
            is_recorded_ ? cuda::driver().await_event.attempt(event_) : resources_.await(resources_.polled);
    }

    void check() const override { cuda::driver().copy.check(result_); }

private:
    // The event of a destroyed context is not safe to use.
    bool is_pending() {
        if (result_ == cuda::kErrorNotReady && !resources_.is_alive())
            result_ = cuda::kErrorContextIsDestroyed;
        return result_ == cuda::kErrorNotReady;
    }

    cuda::Resources& resources_;
    const std::shared_ptr<PeerMapping> mapping_;
    const cuda::Event event_;
    cuda::Result result_ = cuda::kSuccess;
    bool is_recorded_ = false;
};

// The driver opens no handle in the process that made it.
cuda::Pointer own_address_of(const Export& source, size_t size) {
    const auto* address = reinterpret_cast<const void*>(source.start + source.offset);
    const std::optional<Allocation> allocation = find(address);
    const bool is_right = allocation && allocation->id == source.id && allocation->contains(address, size);
    return is_right ? cuda::pointer_to(address) : 0;
}

} // namespace

std::optional<Export> export_range(const void* start, size_t size) noexcept try {
    const std::optional<Allocation> allocation = find(start);
    if (!allocation || !allocation->is_plain || !allocation->contains(start, size)) return std::nullopt;
    Handles& handles = per_process<Handles>();
    const std::lock_guard lock(handles.mutex);
    auto known = handles.by_id.find(allocation->id);
    if (known == handles.by_id.end()) {
        const cuda::Current current(cuda::Resources::of(*allocation).context);
        cuda::IpcHandle handle{};
        cuda::driver().get_ipc_handle(&handle, cuda::pointer_to(allocation->start));
        if (handles.by_id.size() == kMostHandlesKept) handles.by_id.clear();
        known = handles.by_id.emplace(allocation->id, handle).first;
    }
    return Export{handles.process,
                  allocation->id,
                  cuda::pointer_to(allocation->start),
                  allocation->size,
                  cuda::pointer_to(start) - cuda::pointer_to(allocation->start),
                  std::to_array(known->second.bytes)};
} catch (const std::exception&) {
    return std::nullopt;
}

std::unique_ptr<Copy> Copy::start(std::byte* to, const Export& from, size_t size) {
    cuda::Resources& resources = cuda::Resources::of(require(to));
    const cuda::Current current(resources.context);
    std::shared_ptr<PeerMapping> mapping;
    if (from.process != per_process<Handles>().process)
        mapping = per_process<PeerMappings>().find_or_open(resources, from);
    const cuda::Pointer source =
        mapping ? mapping->address_of(from.offset, size) : own_address_of(from, size);
    if (!source) return nullptr;
    auto copy = std::make_unique<StreamCopy>(resources, std::move(mapping));
    copy->begin(to, source, size);
    return copy;
}

void close_idle_mappings() noexcept try {
    per_process<PeerMappings>().close_idle(true);
} catch (const std::bad_alloc&) { // then there has never been one
}

} // namespace ibx::gpu
