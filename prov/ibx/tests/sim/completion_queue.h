#pragma once

#include <infiniband/verbs.h>

#include "sim/device.h"

namespace ibx::sim {

struct CompletionQueue : ibv_cq {
    enum class Arming { none, solicited_only, any };

    struct Entry {
        ibv_wc completion;
        // Polling it frees the queue pair's send slots up to this one.
        uint64_t send_sequence = 0;
    };

    void add(Entry entry, bool solicited = false);
    void fail();
    void lose_entries_and_fail();

    std::list<Entry> entries;
    Arming arming = Arming::none;
    bool failed = false;
    size_t users = 0;
    FetchedEvents fetched;
};

inline CompletionQueue& queue_of(ibv_cq* queue) { return *static_cast<CompletionQueue*>(queue); }
void fail_completion_queues_of(const Adapter& adapter);

int poll_completions(ibv_cq* queue, int most, ibv_wc* completions);
int arm(ibv_cq* queue, int solicited_only);

} // namespace ibx::sim
