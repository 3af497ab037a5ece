#pragma once

#include "info/machine.h"
#include "info/table.h"

namespace ibx::info {

Table ports_table(const Machine& machine);
Table limits_table(const CacheLimits& cache);
Table settings_table(bool with_meanings);

struct Protocols {
    Table table;
    std::string failure; // why the table lacks a link; empty if it is whole
};

// Found by sending messages, so it shows what the installed provider does under the present limits.
Protocols find_protocols(const Machine& machine);

} // namespace ibx::info
