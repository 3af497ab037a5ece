#include "simulation/invariants.h"

#include "worker/invariants.h"

namespace ibx::simulation {

void check_all_invariants() {
    for (Worker& worker : per_process<OpenWorkers>().entries) check_invariants(worker);
}

} // namespace ibx::simulation
