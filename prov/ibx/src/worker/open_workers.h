#pragma once

#include <mutex>

#include "worker/worker.h"

namespace ibx {

// Keeps a domain in its process's list, for the state dump and for the process's exit.
struct OpenEngine : Hook<> {
    explicit OpenEngine(Engine& domain_engine);
    ~OpenEngine();

    Engine& engine;
};

// One for each process.
struct OpenEngines {
    std::timed_mutex mutex;
    List<OpenEngine> entries;
};

inline OpenEngine::OpenEngine(Engine& domain_engine) : engine(domain_engine) {
    OpenEngines& open = per_process<OpenEngines>();
    const std::lock_guard lock(open.mutex);
    open.entries.push_back(*this);
}

inline OpenEngine::~OpenEngine() {
    const std::lock_guard lock(per_process<OpenEngines>().mutex);
    unlink();
}

} // namespace ibx
