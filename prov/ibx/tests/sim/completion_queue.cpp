#include "sim/completion_queue.h"

#include <algorithm>

#include "sim/device.h"
#include "sim/queue_pair.h"

using namespace ibx::sim;

namespace {

struct CompletionChannel : ibv_comp_channel {
    EventQueue<CompletionQueue*> events;
};

CompletionChannel& channel_of(ibv_comp_channel* channel) { return *static_cast<CompletionChannel*>(channel); }

std::vector<CompletionQueue*>& every_queue() { return immortal<std::vector<CompletionQueue*>>(); }

// Only the id, the status and the queue pair number of a failed completion mean anything.
void scramble(ibv_wc& completion) {
    completion.opcode = (completion.opcode & IBV_WC_RECV) ? IBV_WC_RDMA_WRITE : IBV_WC_RECV;
    completion.byte_len = ~0U;
}

int take_entries(CompletionQueue& queue, int most, ibv_wc* completions) {
    const Call call;
    if (!queue.entries.empty() && fault_strikes("ibv_poll_cq")) return -EIO;
    int count = 0;
    for (; count < most && !queue.entries.empty(); queue.entries.pop_front()) {
        const auto& [completion, sequence] = queue.entries.front();
        if (QueuePair* pair = find_queue_pair(completion.qp_num)) {
            pair->sends_retired = std::max(pair->sends_retired, sequence);
        }
        completions[count++] = completion;
    }
    world().counters.completions_polled += count;
    return count;
}

int set_arming(CompletionQueue& queue, CompletionQueue::Arming arming) {
    const Call call;
    if (fault_strikes("ibv_req_notify_cq")) return errno = EIO;
    ++world().counters.arms;
    queue.arming = std::max(queue.arming, arming);
    return 0;
}

} // namespace

namespace ibx::sim {

void CompletionQueue::add(Entry entry, bool solicited) {
    if (failed) return;
    if (std::ssize(entries) == cqe) {
        violation("cq-overrun", "more than " + std::to_string(cqe) + " completions were waiting");
        return fail();
    }
    if (entry.completion.status != IBV_WC_SUCCESS) scramble(entry.completion);
    entries.push_back(entry);
    if (arming == Arming::any || (arming == Arming::solicited_only && solicited)) {
        arming = Arming::none;
        if (channel) channel_of(channel).events.push(this, this);
    }
}

void CompletionQueue::fail() {
    failed = true;
    context_of(context).raise(IBV_EVENT_CQ_ERR, static_cast<ibv_cq*>(this));
}

void CompletionQueue::lose_entries_and_fail() {
    if (failed || context_of(context).dead) return;
    entries.clear();
    fail();
}

void fail_completion_queues_of(const Adapter& adapter) {
    for (CompletionQueue* queue : every_queue()) {
        if (&adapter_of(queue->context) == &adapter) queue->lose_entries_and_fail();
    }
}

int poll_completions(ibv_cq* queue, int most, ibv_wc* completions) {
    reach(Point::before_poll);
    const int count = take_entries(queue_of(queue), most, completions);
    reach(Point::after_poll);
    return count;
}

int arm(ibv_cq* queue, int solicited_only) {
    using Arming = CompletionQueue::Arming;
    reach(Point::before_arm);
    const int error = set_arming(queue_of(queue), solicited_only ? Arming::solicited_only : Arming::any);
    reach(Point::after_arm);
    return error;
}

} // namespace ibx::sim

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return null_with(error);
    auto* channel = new CompletionChannel{{context}};
    channel->fd = channel->events.descriptor();
    ++world().live.completion_channels;
    ++context_of(context).users;
    return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
    const Call call;
    if (channel->refcnt > 0) {
        violation("destroy-order", "a completion channel still has a completion queue");
        return errno = EBUSY;
    }
    --world().live.completion_channels;
    --context_of(channel->context).users;
    delete &channel_of(channel);
    return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* owner, ibv_comp_channel* channel, int vector) {
    const Call call;
    if (const int error = creation_error(__func__, context)) return null_with(error);
    if (size < 1 || size > limits().completion_entries || vector != 0) return null_with(EINVAL);
    if (channel) ++channel->refcnt;
    ++world().live.completion_queues;
    return every_queue().emplace_back(new CompletionQueue{{context, channel, owner, next_number(), size}});
}

int ibv_resize_cq(ibv_cq* queue, int size) {
    const Call call;
    if (const int error = creation_error(__func__, queue->context)) return errno = error;
    if (size < std::ssize(queue_of(queue).entries) || size > limits().completion_entries)
        return errno = EINVAL;
    queue->cqe = size;
    return 0;
}

int ibv_destroy_cq(ibv_cq* handle) {
    const Call call;
    CompletionQueue* queue = &queue_of(handle);
    if (queue->users > 0) {
        violation("destroy-order", "a completion queue still has a queue pair");
        return errno = EBUSY;
    }
    std::erase(every_queue(), queue);
    context_of(queue->context).forget_events_of(handle);
    if (queue->channel) {
        channel_of(queue->channel).events.extract(queue);
        --queue->channel->refcnt;
    }
    queue->fetched.await(__func__);
    --world().live.completion_queues;
    delete queue;
    return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** result, void** owner) {
    reach(Point::before_get_event);
    const int status = channel_of(channel).events.fetch(__func__, [=](CompletionQueue* queue) {
        queue->fetched.add();
        *result = queue;
        *owner = queue->cq_context;
    });
    reach(Point::after_get_event);
    return status;
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
    const Call call;
    queue_of(queue).fetched.acknowledge(count);
}
