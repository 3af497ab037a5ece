#pragma once

#include <string>

#include "harness/environment.h"

namespace ibx::test {

// Keeps the calling thread on one CPU, and gives that CPU's number.
int stay_on_this_cpu();

// While it lives, hwloc sees four nodes in a ring, with one CPU each and `cpu` on `home`. Node N has the
// adapter simN at PCI bus 0x10 * (N + 1), with the network interface ethN.
class FourNodeMachine {
public:
    FourNodeMachine(int cpu, int home);

private:
    Fd file_;
    Setting xml_;
};

} // namespace ibx::test
