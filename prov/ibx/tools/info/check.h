#pragma once

#include "info/machine.h"
#include "info/table.h"

namespace ibx::info {

// A warning costs speed or reach. A fault stops jobs.
enum class Verdict { ok, note, warning, fault };

struct Finding {
    Verdict verdict;
    const char* check;
    std::string detail;
    std::string remedy;
};

std::vector<Finding> run_checks(const Machine& machine);

Table findings_table(const std::vector<Finding>& findings);
std::string findings_text(const std::vector<Finding>& findings);

} // namespace ibx::info
