#pragma once

#include <infiniband/verbs.h>

#include <string>

#include "support/handles.h"

// The machine's adapters, and opening them. ibx uses contexts of its own and never those of librdmacm, which
// a forked child inherits but may not use. All of it throws Failure unless it is noexcept.
namespace ibx::verbs {

class AdapterList {
public:
    AdapterList();

    std::span<ibv_device* const> all() const { return {list_.get(), size_t(count_)}; }
    ibv_device* named(const std::string& name) const;

private:
    static void free_list(ibv_device** list) noexcept;

    int count_ = 0;
    Handle<ibv_device*, free_list> list_;
};

void close_context(ibv_context* context) noexcept;
using Context = Handle<ibv_context, close_context>;
Context open_context(ibv_device* device);

// librdmacm keeps a removed adapter open until it lists them again, and some cannot go while anybody has.
void release_removed_adapters() noexcept;

// librdmacm needs its own context to bind an id. This gives that context a descriptor again in a forked child
// that has closed all of them, as daemons do.
void repair_cm_context(const ibv_context& own) noexcept;

// Makes a library's descriptor non-blocking, and keeps it from other programs and from forked children.
void adopt_descriptor(int fd) noexcept;

// A shared handle, which keeps alive the object that it was made from.
template <auto release, typename T>
std::shared_ptr<T> share(T* object, std::shared_ptr<const void> parent) {
    return {object, [parent = std::move(parent)](T* released) { release(released); }};
}

} // namespace ibx::verbs
