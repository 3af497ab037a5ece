add_executable(ibx_cable_test cable_test.cpp host.cpp)
target_link_libraries(ibx_cable_test PRIVATE ibx_harness)
add_dependencies(ibx_cable_test ibx)

# The hosts run in step, so after one failure the later tests would mean nothing.
add_test(NAME cable
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:ibx_cable_test> --gtest_brief=1 --gtest_fail_fast)
set_tests_properties(cable PROPERTIES
    ENVIRONMENT FI_PROVIDER_PATH=${PROJECT_BINARY_DIR} LABELS verbs PROCESSORS 2 TIMEOUT 900)
