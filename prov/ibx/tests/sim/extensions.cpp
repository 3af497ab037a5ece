// The simulated adapter has the plain verbs alone. tests/mlx5/ has a test bed for the others.
#include <infiniband/mlx5dv.h>

#include "sim/world.h"

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* /*pair*/) { return nullptr; }

bool mlx5dv_is_supported(ibv_device* /*device*/) { return false; }

ibv_cq_ex* mlx5dv_create_cq(ibv_context* /*context*/, ibv_cq_init_attr_ex* /*attributes*/,
                            mlx5dv_cq_init_attr* /*own*/) {
    return ibx::sim::null_with(EOPNOTSUPP);
}

int mlx5dv_init_obj(mlx5dv_obj* /*object*/, uint64_t /*kinds*/) { return EOPNOTSUPP; }
