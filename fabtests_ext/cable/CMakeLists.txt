add_library(ibx_cable_host STATIC host.cpp traffic.cpp)
target_link_libraries(ibx_cable_host PUBLIC ibx_harness)

function(add_cable_test name rails)
    add_executable(ibx_${name}_test ${name}_test.cpp)
    target_link_libraries(ibx_${name}_test PRIVATE ibx_cable_host)
    add_dependencies(ibx_${name}_test ibx)
    # The hosts run in step, so after one failure the later tests would mean nothing.
    add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:ibx_${name}_test>
                                  --gtest_brief=1 --gtest_fail_fast)
    set_tests_properties(${name} PROPERTIES LABELS verbs PROCESSORS 2 TIMEOUT 900
        ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};GUEST_RAILS=${rails};GUEST_TIMEOUT=600")
endfunction()

add_cable_test(cable 1)
add_cable_test(rails 2)

add_executable(ibx_pools_test pools_test.cpp)
target_link_libraries(ibx_pools_test PRIVATE ibx_harness)
add_dependencies(ibx_pools_test ibx)
add_test(NAME rails.pools COMMAND ${PROJECT_SOURCE_DIR}/scripts/guest "$<TARGET_FILE:ibx_pools_test> --gtest_brief=1")
set_tests_properties(rails.pools PROPERTIES LABELS verbs PROCESSORS 2 TIMEOUT 900
    ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};FI_IBX_LINK=verbs;GUEST_RAILS=2")
