#pragma once

#include <sys/types.h>

#include "protocol/engine.h"
#include "support/text.h"

namespace ibx {

// The abstract Unix socket on which a process gives its state dump to its own user, without the
// leading zero byte.
inline std::string state_socket_name(uid_t user, pid_t process) {
    return concat("ibx/", user, "/state/", process);
}

// Keeps a domain in its process's dump.
class StateEntry : public Hook<> {
public:
    explicit StateEntry(Engine& domain_engine);
    ~StateEntry();

    Engine& engine;
};

} // namespace ibx
