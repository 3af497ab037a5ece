#pragma once

#include <mutex>

#include "worker/worker.h"

namespace ibx {

// Keeps a worker in its process's list, for the state dump and for the process's exit.
struct OpenWorker : Hook<> {
    explicit OpenWorker(Worker& its_worker);
    ~OpenWorker();

    Worker& worker;
};

// One for each process.
struct OpenWorkers {
    std::timed_mutex mutex;
    List<OpenWorker> entries;
};

inline OpenWorker::OpenWorker(Worker& its_worker) : worker(its_worker) {
    OpenWorkers& open = per_process<OpenWorkers>();
    const std::lock_guard lock(open.mutex);
    open.entries.push_back(*this);
}

inline OpenWorker::~OpenWorker() {
    const std::lock_guard lock(per_process<OpenWorkers>().mutex);
    unlink();
}

} // namespace ibx
