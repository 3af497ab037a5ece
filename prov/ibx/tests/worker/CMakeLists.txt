add_executable(worker_test workers_test.cpp)
target_compile_options(worker_test PRIVATE -O0)
target_link_libraries(worker_test PRIVATE
    ibx_core ibx_invariants ibx_link ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support ibx_runtime ibx_sim
    GTest::gtest_main)
add_test(NAME workers COMMAND worker_test --gtest_brief=1)
set_tests_properties(workers PROPERTIES LABELS "native;threads" TIMEOUT 300)
