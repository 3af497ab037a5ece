#pragma once

#include <cstdint>
#include <random>

namespace ibx::simulation {

class Dice {
public:
    explicit Dice(uint64_t seed) : generator_(seed) {}

    size_t below(size_t bound) { return generator_() % bound; }
    bool one_in(size_t count) { return below(count) == 0; }
    template <class Value>
    Value pick(std::initializer_list<Value> values) {
        return values.begin()[below(values.size())];
    }

private:
    std::mt19937_64 generator_;
};

} // namespace ibx::simulation
