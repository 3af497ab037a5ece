#pragma once

#include <mutex>
#include <unordered_set>

#include "support/threads/fork.h"

namespace ibx::ofi {

// Lists an object for as long as it is open. A handle in an fi_info may be stale or another provider's, so it
// is looked up here before it is used.
template <typename T>
class Listed {
public:
    explicit Listed(T& object) : object_(&object) {
        const std::lock_guard lock(all_.mutex);
        all_.objects.insert(object_);
    }
    Listed(const Listed&) = delete;
    ~Listed() {
        const std::lock_guard lock(all_.mutex);
        all_.objects.erase(object_);
    }

    // Null unless the handle is that of an open T.
    static T* find(void* handle) {
        All& all = per_process<All>();
        const std::lock_guard lock(all.mutex);
        return all.objects.contains(handle) ? static_cast<T*>(handle) : nullptr;
    }

private:
    struct All {
        std::mutex mutex;
        std::unordered_set<const void*> objects;
    };

    All& all_ = per_process<All>();
    const T* const object_;
};

} // namespace ibx::ofi
