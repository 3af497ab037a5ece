#pragma once

#include "info/machine.h"
#include "info/table.h"

namespace ibx::info {

Table ports_table(const Machine& machine);
Table limits_table();
Table settings_table(bool with_meanings);

// Found by sending messages, so it shows what the installed provider does under the present limits.
Table protocols_table(const Machine& machine);

} // namespace ibx::info
