#pragma once

#include "harness/pattern.h"

namespace ibx::test {

// Anonymous pages. Unlike Bytes, they can be unmapped, and cost nothing until they are touched.
class Mapping : public Buffer {
public:
    explicit Mapping(size_t size, void* at = nullptr);
    Mapping(const Mapping&) = delete;
    ~Mapping();
};

} // namespace ibx::test
