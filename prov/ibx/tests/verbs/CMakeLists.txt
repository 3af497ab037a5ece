# The rig and the traffic tests run both on the simulated adapter and on a kernel's.
add_library(verbs_link_rig OBJECT rig.cpp traffic_test.cpp)
target_compile_options(verbs_link_rig PUBLIC -O0)
target_link_libraries(verbs_link_rig PUBLIC ibx_support GTest::gtest_main)
set(layers verbs_link_rig ibx_verbs ibx_memory ibx_support ibx_runtime)

add_executable(verbs_link_sim_test
    drivers_test.cpp failing_new.cpp faults_test.cpp outage_test.cpp path_cache_test.cpp resume_test.cpp
    rules_test.cpp shared_device_test.cpp simulated.cpp teardown_test.cpp)
target_link_libraries(verbs_link_sim_test PRIVATE ${layers} ibx_sim)

add_executable(verbs_link_test kernel_test.cpp)
target_link_libraries(verbs_link_test PRIVATE ${layers} PkgConfig::VERBS)

function(add_simulated_test name)
    add_test(NAME verbs_link.${name} COMMAND verbs_link_sim_test --gtest_brief=1)
    set_tests_properties(verbs_link.${name} PROPERTIES LABELS native TIMEOUT 300 ENVIRONMENT "${ARGN}")
endfunction()
add_simulated_test(shared IBX_SIM=infiniband)
add_simulated_test(strict IBX_SIM=infiniband FI_IBX_RECEIVE_BUFFERS=strict)
add_simulated_test(iwarp IBX_SIM=iwarp)

add_test(NAME verbs_link.threads COMMAND verbs_link_sim_test --gtest_brief=1 --gtest_filter=Teardown.*-*Child*)
set_tests_properties(verbs_link.threads PROPERTIES LABELS threads TIMEOUT 300)

add_test(NAME verbs_link.kernel
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/on-verbs sh -c
            "$0 --gtest_brief=1 && FI_IBX_RECEIVE_BUFFERS=strict $0 --gtest_brief=1 --gtest_filter='Traffic.*'"
            $<TARGET_FILE:verbs_link_test>)
set_tests_properties(verbs_link.kernel PROPERTIES LABELS verbs TIMEOUT 600)

# The tests take the first port, so they run only if there is no other.
add_test(NAME verbs_link.siw
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/guest
            "test $(ls /sys/class/infiniband) = siw0 && $<TARGET_FILE:verbs_link_test> --gtest_brief=1")
set_tests_properties(verbs_link.siw PROPERTIES LABELS verbs TIMEOUT 600 ENVIRONMENT GUEST_ADAPTER=siw)
