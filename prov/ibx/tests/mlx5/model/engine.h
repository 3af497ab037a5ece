// The adapter's own activity. A doorbell is a store that nothing traps, so a thread watches the queues.
#pragma once

#include <set>

#include "mlx5/model/queues.h"

namespace ibx::mlx5_model {

class Engine {
public:
    Engine();

    // Takes all that the driver has posted, and writes all completions. False if there was nothing to do.
    bool run();
    // In a forked child, which has no such thread.
    static void forget();

    std::set<Qp*> qps;
    std::set<Srq*> srqs;
    std::set<Cq*> cqs;
};

// Starts at its first use. Needs the Lock.
Engine& engine();

} // namespace ibx::mlx5_model
