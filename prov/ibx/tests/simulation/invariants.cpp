#include "simulation/invariants.h"

#include "worker/invariants.h"
#include "worker/open_workers.h"

namespace ibx::simulation {

void check_all_invariants() {
    for (const OpenWorker& entry : per_process<OpenWorkers>().entries) check_invariants(entry.worker);
}

} // namespace ibx::simulation
