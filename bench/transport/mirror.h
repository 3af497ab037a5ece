#pragma once

#include "transport/transport.h"

namespace ibx::bench {

// The memory that messages really leave from and arrive in: a copy of a host range on the current GPU, or
// else that range itself. Patterns are written and checked in the host's.
class Mirror {
public:
    Mirror(Bytes host, Memory memory);
    Mirror(const Mirror&) = delete;
    Mirror& operator=(const Mirror&) = delete;
    ~Mirror();

    // Each takes a part of the host range. The copies have ended on return.
    Bytes of(Bytes part) const { return {start_ + (part.data() - host_), part.size()}; }
    void upload(Bytes part) const { copy(of(part), part); }
    void download(Bytes part) const { copy(part, of(part)); }

private:
    static void copy(Bytes to, Bytes from);

    std::byte* host_;
    std::byte* start_;
};

} // namespace ibx::bench
