#pragma once

#include <rdma/fi_domain.h>

namespace ibx::ofi {

extern fi_ops_mr mr_ops;

} // namespace ibx::ofi
