add_subdirectory(model)
pkg_check_modules(MLX5 REQUIRED IMPORTED_TARGET libmlx5)

# These link the model, which puts it in front of the C library as preloading does.
add_executable(mlx5_path_test differential_test.cpp loop.cpp queues_test.cpp)
target_compile_options(mlx5_path_test PRIVATE -O1)
target_link_libraries(mlx5_path_test PRIVATE
    mlx5_model ibx_verbs ibx_memory ibx_support ibx_runtime PkgConfig::VERBS PkgConfig::MLX5 GTest::gtest_main)
add_test(NAME mlx5.paths COMMAND mlx5_path_test --gtest_brief=1)

add_executable(mlx5_provider_test provider_test.cpp)
target_link_libraries(mlx5_provider_test PRIVATE mlx5_model ibx_harness)
add_dependencies(mlx5_provider_test ibx)
add_test(NAME mlx5.provider COMMAND mlx5_provider_test --gtest_brief=1)

set_tests_properties(mlx5.paths mlx5.provider PROPERTIES LABELS native TIMEOUT 300
    ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};FI_IBX_LINK=verbs;IBX_SIM=mlx5")
