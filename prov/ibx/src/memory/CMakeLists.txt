ibx_layer(ibx_memory
    buffer_pool.cpp known_areas.cpp loan.cpp loan_allowance.cpp mappings.cpp memlock.cpp placement.cpp
    registration_cache.cpp topology.cpp unmap_monitor.cpp
    gpu/cuda.cpp gpu/gpu.cpp gpu/ipc.cpp gpu/pipeline.cpp gpu/registrations.cpp)
target_link_libraries(ibx_memory PUBLIC PkgConfig::HWLOC ${CMAKE_DL_LIBS})
