#pragma once

#include "ofi/object.h"

namespace ibx::ofi {

struct Fabric : Object<Fabric, fid_fabric> {
    explicit Fabric(void* context);
    ~Fabric();
};

int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void* context) noexcept;

} // namespace ibx::ofi
