#include "cuda/stream.h"

#include <map>
#include <utility>

namespace ibx::cuda {

using namespace model;

struct StreamObject {
    std::shared_ptr<Queue> queue;
};

struct EventObject {
    // Before the first record, the start of its context's default stream.
    std::shared_ptr<Queue> queue;
    uint64_t position = 0;
    std::shared_ptr<Result> outcome = std::make_shared<Result>(kSuccess);

    Result result() const { return queue->health() != kSuccess ? queue->health() : *outcome; }
};

namespace {

constexpr unsigned kAllEventFlags = 7;

// Those of a destroyed context stay, so that using one gives an error where a real driver may crash.
template <typename Object>
std::map<Object*, std::unique_ptr<Object>>& handles() {
    return lasting<std::map<Object*, std::unique_ptr<Object>>>();
}

template <typename Object>
Object* create(std::shared_ptr<Queue> queue) {
    auto* object = new Object{std::move(queue)};
    handles<Object>()[object].reset(object);
    return object;
}

template <typename Object>
size_t count_in(const ContextObject& context) {
    size_t count = 0;
    for (const auto& [handle, object] : handles<Object>()) count += object->queue->context_id == context.id;
    return count;
}

template <typename Object>
Result check_handle(Object* handle) {
    if (!handles<Object>().contains(handle)) return error::kInvalidHandle;
    return handle->queue->health() == error::kContextIsDestroyed ? error::kContextIsDestroyed : kSuccess;
}

// These calls need no current context. The body gets a copy, as it may release the lock.
template <typename Body>
Result serve_event(const char* call, Event event, Body body) {
    return serve(call, [&]() -> Result {
        note_gpu_work(call);
        if (const Result refusal = check_handle(event)) return refusal;
        return body(EventObject(*event));
    });
}

} // namespace

namespace model {

void Queue::add(std::function<void()> action, bool is_copy) {
    live().queued_copies += is_copy;
    tasks_.push_back({std::move(action), is_copy, Clock::now(), queries_});
}

bool Queue::is_held() const {
    return scenario().hold == (is_default ? Hold::default_streams : Hold::non_blocking_streams);
}

bool Queue::is_due(const Task& task) const {
    return !task.is_copy || queries_ - task.queries_before >= settings().copy_queries ||
           Clock::now() - task.added >= std::chrono::microseconds(settings().copy_microseconds);
}

void Queue::run_next() {
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    ++done_;
    live().queued_copies -= task.is_copy;
    if (health() == kSuccess) task.action();
}

bool Queue::advance(uint64_t position) {
    while (done_ < position && !is_held() && is_due(tasks_.front())) run_next();
    return done_ >= position;
}

bool Queue::query(uint64_t position) {
    ++queries_;
    return advance(position);
}

void Queue::finish(uint64_t position) {
    const auto kept = shared_from_this();
    while (done_ < position && is_held()) let_others_run();
    while (done_ < position) run_next();
}

Result Queue::synchronize() {
    finish(end());
    return health() != kSuccess ? health() : std::exchange(unreported, kSuccess);
}

void Queue::drain() {
    while (!is_idle()) run_next();
}

Result find_queue(Stream stream, const ContextObject& context, std::shared_ptr<Queue>& queue) {
    if (stream) {
        if (const Result refusal = check_handle(stream)) return refusal;
    }
    queue = stream ? stream->queue : context.default_queue;
    return queue->context_id == context.id ? kSuccess : error::kInvalidHandle;
}

void advance_default_streams() {
    for (const ContextObject& context : every_context()) {
        if (context.id != 0) context.default_queue->advance(context.default_queue->end());
    }
}

void finish_default_streams() {
    for (const ContextObject& context : every_context()) {
        if (context.id != 0) context.default_queue->finish(context.default_queue->end());
    }
}

void end_streams_of(ContextObject& context) {
    context.default_queue->drain();
    for (const auto& queue : std::exchange(context.other_queues, {})) queue->drain();
    live().streams -= count_in<StreamObject>(context);
    live().events -= count_in<EventObject>(context);
}

} // namespace model

Result cuStreamCreate(Stream* stream, unsigned flags) {
    return serve_in_context(__func__, [&](ContextObject& context) {
        note_gpu_work("cuStreamCreate");
        if (!stream || flags > kStreamNonBlocking) return error::kInvalidValue;
        auto queue = context.default_queue;
        if (flags == kStreamNonBlocking)
            queue = context.other_queues.emplace_back(std::make_shared<Queue>(context, false));
        ++live().streams;
        return give(stream, create<StreamObject>(queue));
    });
}

Result cuStreamDestroy_v2(Stream stream) {
    return serve(__func__, [&] {
        note_gpu_work("cuStreamDestroy_v2");
        if (const Result refusal = check_handle(stream)) return refusal;
        if (std::erase(stream->queue->context.other_queues, stream->queue) > 0) stream->queue->drain();
        handles<StreamObject>().erase(stream);
        --live().streams;
        return kSuccess;
    });
}

Result cuStreamQuery(Stream stream) {
    return serve_on_stream(__func__, stream, [&](Queue& queue) {
        note_gpu_work("cuStreamQuery");
        return queue.query(queue.end()) ? queue.synchronize() : kErrorNotReady;
    });
}

Result cuStreamSynchronize(Stream stream) {
    return serve_on_stream(__func__, stream, [&](Queue& queue) {
        if (stream) note_gpu_work("cuStreamSynchronize");
        return queue.synchronize();
    });
}

Result cuEventCreate(Event* event, unsigned flags) {
    return serve_in_context(__func__, [&](const ContextObject& context) {
        note_gpu_work("cuEventCreate");
        if (!event || flags > kAllEventFlags) return error::kInvalidValue;
        ++live().events;
        return give(event, create<EventObject>(context.default_queue));
    });
}

Result cuEventDestroy_v2(Event event) {
    return serve_event(__func__, event, [&](const EventObject&) {
        handles<EventObject>().erase(event);
        --live().events;
        return kSuccess;
    });
}

Result cuEventRecord(Event event, Stream stream) {
    return serve_on_stream(__func__, stream, [&](Queue& queue) {
        note_gpu_work("cuEventRecord");
        if (const Result refusal = check_handle(event)) return refusal;
        if (event->queue->context_id != queue.context_id) return error::kInvalidHandle;
        *event = {queue.shared_from_this(), queue.end() + 1};
        queue.add_step([&queue, place = std::weak_ptr(event->outcome)] {
            if (const auto outcome = place.lock()) *outcome = std::exchange(queue.unreported, kSuccess);
        });
        return kSuccess;
    });
}

Result cuEventQuery(Event event) {
    return serve_event(__func__, event, [](const EventObject& recorded) {
        const bool reached = recorded.queue->query(recorded.position);
        return reached || recorded.result() != kSuccess ? recorded.result() : kErrorNotReady;
    });
}

Result cuEventSynchronize(Event event) {
    return serve_event(__func__, event, [](const EventObject& recorded) {
        recorded.queue->finish(recorded.position);
        return recorded.result();
    });
}

} // namespace ibx::cuda
