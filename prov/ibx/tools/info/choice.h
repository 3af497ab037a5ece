#pragma once

#include "info/check.h"

// Which network a job gets when its program names none, and why.
namespace ibx::info {

Table choice_table(const Machine& machine);

// Nothing if no port is usable.
std::optional<Finding> check_choice(const Machine& machine);

} // namespace ibx::info
