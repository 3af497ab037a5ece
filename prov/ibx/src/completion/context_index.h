#pragma once

#include <cassert>

#include "completion/operation.h"
#include "support/buckets.h"

namespace ibx {

// Finds operations by the application's context, for fi_cancel.
class ContextIndex {
public:
    static bool holds(const Operation& operation) { return operation.Hook<ByContext>::linked(); }

    void add(Operation& operation) noexcept {
        assert(!holds(operation));
        buckets_.add(operation, ++count_, [](const Operation& item) { return key(item.context); });
    }

    void remove(Operation& operation) noexcept {
        if (!holds(operation)) return;
        buckets_.remove(operation);
        if (--count_ == 0) buckets_.shrink();
    }

    // The one that was added first, or null.
    Operation* find(const void* context) const {
        for (Operation& operation : buckets_[key(context)]) {
            if (operation.context == context) return &operation;
        }
        return nullptr;
    }

private:
    static uint64_t key(const void* context) { return reinterpret_cast<uintptr_t>(context); }

    Buckets<Operation, ByContext> buckets_;
    size_t count_ = 0;
};

} // namespace ibx
