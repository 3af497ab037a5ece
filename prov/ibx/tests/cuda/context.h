// Contexts, and each thread's stack of them.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "cuda/driver.h"

namespace ibx::cuda {

namespace model {
struct Queue;
}

// Is never freed. It comes back to life with another id, so a handle alone does not identify a context.
struct ContextObject {
    Device device = 0;
    bool primary = false;
    unsigned retains = 0;
    unsigned long long id = 0; // 0 while it is destroyed
    unsigned flags = 0;
    Result fault = kSuccess;
    std::shared_ptr<model::Queue> default_queue;
    std::vector<std::shared_ptr<model::Queue>> other_queues;

    Result health() const { return id == 0 ? error::kContextIsDestroyed : fault; }
};

namespace model {

inline std::list<ContextObject>& every_context() { return lasting<std::list<ContextObject>>(); }
Context current_context();

// For a call that needs a working current context, which the body gets.
template <typename Body>
Result serve_in_context(const char* call, Body body) {
    return serve(call, [&]() -> Result {
        Context context = current_context();
        if (!context) return error::kInvalidContext;
        if (const Result trouble = context->health()) return trouble;
        return body(*context);
    });
}

} // namespace model
} // namespace ibx::cuda
