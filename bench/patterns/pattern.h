// A pattern is a piece of work whose cost should be proportional to its size.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace ibx::growth {

struct Pattern {
    // What its size counts. The driver has one N for each.
    enum Unit { messages, members, endpoints, domains };

    std::string name;
    Unit unit;
    // Throws unless the work really happened.
    std::function<void(size_t size)> run;
    // Each link has code of its own for it.
    bool depends_on_link = false;
};

using Patterns = std::vector<Pattern>;

void add_matching(Patterns& patterns);
void add_cancelling(Patterns& patterns);
void add_peers(Patterns& patterns);
void add_connecting(Patterns& patterns);
void add_sets(Patterns& patterns);

} // namespace ibx::growth
