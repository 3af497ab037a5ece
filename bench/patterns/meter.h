// Measuring, and waiting in a way that hardly shows in the counts.
#pragma once

#include <functional>

#include "harness/check.h"

namespace ibx::growth {

// Prints the time that `work` takes as a line of JSON. Under callgrind it also dumps what all threads did
// meanwhile. The driver adds up the measurements of a pattern that have the same phase.
void measure(const std::function<void()>& work, const char* phase = "");

void await(const char* what, const std::function<bool()>& done, test::Where where = {});

} // namespace ibx::growth
