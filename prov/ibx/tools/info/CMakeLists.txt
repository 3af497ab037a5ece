add_executable(ibx_info
    check.cpp choice.cpp live_state.cpp loopback.cpp machine.cpp main.cpp mlx5.cpp overview.cpp siblings.cpp table.cpp)
target_include_directories(ibx_info PRIVATE ..)
target_compile_definitions(ibx_info PRIVATE IBX_VERSION="${PROJECT_VERSION}")
target_link_libraries(ibx_info PRIVATE ibx_link ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support ibx_runtime PkgConfig::VERBS)
