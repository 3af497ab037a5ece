// Runs a program between two endpoints, and holds all that can be seen on the way to the contract.
#pragma once

#include "cases/order_program.h"

namespace ibx::test::order {

struct Setup {
    Options options;
    // The connection is up before the first transfer.
    bool warm;
    // The initiator is the side that accepts the connection, where the type or a warm-up decides that.
    bool reversed;
};

// Neither endpoint makes progress unless the program polls it. Throws at the first broken promise.
void run_program(const Setup& setup, const Recipe& recipe);

} // namespace ibx::test::order
