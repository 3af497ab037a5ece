# add_memory_test(NAME shm|sim|verbs LABELS COMMAND...)
function(add_memory_test name link labels)
    set(shm FI_PROVIDER_PATH=${PROJECT_BINARY_DIR} FI_IBX_LINK=shm)
    set(sim FI_PROVIDER_PATH=${PROJECT_BINARY_DIR}/sim FI_IBX_LINK=verbs IBX_SIM=infiniband)
    set(verbs FI_PROVIDER_PATH=${PROJECT_BINARY_DIR} FI_IBX_LINK=verbs)
    add_test(NAME memory.${name} COMMAND ${ARGN})
    set_tests_properties(memory.${name} PROPERTIES ENVIRONMENT "${${link}}" LABELS "${labels}" TIMEOUT 400)
endfunction()

add_library(ibx_memory_test_tools STATIC machine.cpp)
target_include_directories(ibx_memory_test_tools PUBLIC .)
target_link_libraries(ibx_memory_test_tools PUBLIC ibx_harness)

add_executable(memory_unit_test
    areas_test.cpp cache_test.cpp fixtures.cpp loan_test.cpp memlock_test.cpp pool_test.cpp topology_test.cpp)
target_link_libraries(memory_unit_test PRIVATE ibx_memory ibx_support ibx_runtime ibx_memory_test_tools)
add_memory_test(unit shm native memory_unit_test)
add_memory_test(unit.old_kernel shm native deny_call PROCMAP_QUERY $<TARGET_FILE:memory_unit_test>
    --gtest_filter=Cache*)
add_memory_test(unit.threads shm threads memory_unit_test --gtest_filter=CacheThreads.*)

add_library(memory_transfer_tests OBJECT transfer_test.cpp)
target_link_libraries(memory_transfer_tests PUBLIC ibx_memory_test_tools)

add_executable(memory_sim_test networks_test.cpp sim_test.cpp)
target_include_directories(memory_sim_test PRIVATE ..)
target_link_libraries(memory_sim_test PRIVATE memory_transfer_tests ibx_on_sim)
add_memory_test(sim sim native memory_sim_test)
add_memory_test(sim.old_kernel sim native deny_call PROCMAP_QUERY $<TARGET_FILE:memory_sim_test>
    --gtest_filter=*.NoStaleBytes*)

add_executable(memory_verbs_test fork_test.cpp)
target_link_libraries(memory_verbs_test PRIVATE memory_transfer_tests)
add_memory_test(verbs verbs verbs ${PROJECT_SOURCE_DIR}/scripts/on-verbs $<TARGET_FILE:memory_verbs_test>)

add_executable(memory_numa_test hugetlb_test.cpp numa_test.cpp)
target_include_directories(memory_numa_test PRIVATE ../../src)
target_link_libraries(memory_numa_test PRIVATE ibx_harness ${CMAKE_DL_LIBS})
target_link_options(memory_numa_test PRIVATE LINKER:--export-dynamic-symbol=ibv_reg_mr_iova2)
add_memory_test(numa verbs verbs ${PROJECT_SOURCE_DIR}/scripts/guest
    "echo 2 >/proc/sys/vm/nr_hugepages && $<TARGET_FILE:memory_numa_test>")
