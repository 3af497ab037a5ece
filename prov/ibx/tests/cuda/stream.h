// Streams and events. Work in a non-blocking stream is done only when somebody asks how far that stream has
// come, which is as late as a real GPU could do it unnoticed.
#pragma once

#include <chrono>
#include <deque>
#include <functional>

#include "cuda/context.h"

namespace ibx::cuda::model {

// The work of a stream. A context's blocking streams share the queue of its default stream.
struct Queue : std::enable_shared_from_this<Queue> {
    Queue(ContextObject& context, bool is_default)
        : context(context), context_id(context.id), is_default(is_default) {}

    Result health() const { return context.id == context_id ? context.fault : error::kContextIsDestroyed; }
    bool is_idle() const { return tasks_.empty(); }
    // The position after all that has been added.
    uint64_t end() const { return done_ + tasks_.size(); }

    void add_copy(std::function<void()> action) { add(std::move(action), true); }
    // Takes no time once all before it is done.
    void add_step(std::function<void()> action) { add(std::move(action), false); }
    // Does what is due, and says whether that has reached the position.
    bool advance(uint64_t position);
    bool query(uint64_t position);
    // These two release the lock while the queue is held.
    void finish(uint64_t position);
    Result synchronize();
    // Without regard to a hold.
    void drain();

    ContextObject& context;
    const unsigned long long context_id;
    const bool is_default;
    Result unreported = kSuccess; // the error of a copy, until an event or a synchronization takes it

private:
    using Clock = std::chrono::steady_clock;

    struct Task {
        std::function<void()> action;
        bool is_copy;
        Clock::time_point added;
        uint64_t queries_before;
    };

    void add(std::function<void()> action, bool is_copy);
    bool is_held() const;
    bool is_due(const Task& task) const;
    void run_next();

    std::deque<Task> tasks_;
    uint64_t done_ = 0;
    uint64_t queries_ = 0;
};

// Gives the stream's queue, or why the stream cannot be used in this context.
Result find_queue(Stream stream, const ContextObject& context, std::shared_ptr<Queue>& queue);

template <typename Body>
Result serve_on_stream(const char* call, Stream stream, Body body) {
    return serve_in_context(call, [&](const ContextObject& context) -> Result {
        std::shared_ptr<Queue> queue;
        if (const Result refusal = find_queue(stream, context, queue)) return refusal;
        return body(*queue);
    });
}

// An application need not ask after its default stream, so that one moves with time alone.
void advance_default_streams();
void finish_default_streams();
void end_streams_of(ContextObject& context);

} // namespace ibx::cuda::model
