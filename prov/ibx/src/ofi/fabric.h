#pragma once

#include "ofi/listed.h"
#include "ofi/object.h"

// fi_fabric(3). It owns only a name. Closing it rejects the connection requests that are still unanswered.
namespace ibx::ofi {

struct Fabric : Object<Fabric, fid_fabric> {
    Fabric(const fi_fabric_attr& attributes, void* context);
    ~Fabric();

    const std::string name;

private:
    Listed<Fabric> listed_{*this};
};

int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void* context) noexcept;

} // namespace ibx::ofi
