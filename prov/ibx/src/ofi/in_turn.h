#pragma once

#include "ofi/object.h"

// Data calls are written for one thread at a time. Where the application does not promise that, each object
// gets ops tables that make the same calls during the thread's Turn.
namespace ibx::ofi {

enum class CallKind {
    posts, // a caller that retries it after -FI_EAGAIN is polling too
    polls,
};

// Fills a slot of an ops table with a function that calls the same slot of `table`, on a Self.
template <typename Self, auto& table, auto slot, CallKind kind = CallKind::posts>
class InTurn {
public:
    template <typename Result, typename... Arguments>
    using Function = Result (*)(Arguments...);

    template <typename Result, typename Handle, typename... Arguments>
    constexpr operator Function<Result, Handle*, Arguments...>() const {
        return call<Result, Handle, Arguments...>;
    }

private:
    template <typename Result, typename Handle, typename... Arguments>
    static Result call(Handle* handle, Arguments... arguments) {
        const Self& self = Self::from(handle);
        const Result result = [&]() __attribute__((always_inline)) {
            Worker& worker = self.likely_worker();
            if (const Turnstile::Favoured turn(worker.turnstile);
                turn && &self.likely_worker() == &worker &&
                (kind == CallKind::posts || !worker.has_teammates())) [[likely]]
                return (table.*slot)(handle, arguments...);
            return call_slowly<Result>(handle, arguments...);
        }
        ();
        if (kind == CallKind::polls || result == Result(-FI_EAGAIN))
            self.pool.after_poll(self.likely_worker());
        return result;
    }

    template <typename Result>
    [[gnu::noinline]] static Result call_slowly(auto* handle, auto... arguments) {
        const Self& self = Self::from(handle);
        const Turn turn(self);
        if (kind == CallKind::polls && self.worker->has_teammates())
            locked(self.worker->lock, [&] { self.worker->poll_teammates(); });
        return (table.*slot)(handle, arguments...);
    }
};

} // namespace ibx::ofi
