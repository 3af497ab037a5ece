# Only the daemon needs an adapter, so on the simulated one it serves real processes of the shipped provider.
add_executable(ibx_proxyd_on_sim ../../tools/proxyd/main.cpp failing_adapter.cpp)
target_link_libraries(ibx_proxyd_on_sim PRIVATE
    ibx_daemon ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support ibx_runtime ibx_sim)

add_executable(proxy_test bad_client_test.cpp daemon_process.cpp daemon_test.cpp direct_peer_test.cpp stall_test.cpp)
target_compile_options(proxy_test PRIVATE -O0)
target_compile_definitions(proxy_test PRIVATE IBX_DAEMON="$<TARGET_FILE:ibx_proxyd_on_sim>")
target_link_libraries(proxy_test PRIVATE ibx_harness ibx_proxy ibx_shm ibx_memory ibx_support ibx_runtime)
add_dependencies(proxy_test ibx ibx_proxyd_on_sim)

function(add_proxy_test name labels)
    add_test(NAME proxy.${name} COMMAND ${ARGN})
    set_tests_properties(proxy.${name} PROPERTIES LABELS "${labels}" TIMEOUT 900 SKIP_RETURN_CODE 77
        ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};GUEST_TIMEOUT=800")
endfunction()

set(with_daemon ${CMAKE_CURRENT_SOURCE_DIR}/with-daemon)
set(blackbox IBX_TEST_NEEDS_TRAFFIC=1 $<TARGET_FILE:ibx_blackbox> --gtest_brief=1)
add_proxy_test(daemon native proxy_test --gtest_brief=1 --gtest_filter=-*OnSoftRoce.*)
add_proxy_test(blackbox "native;parallel" ${with_daemon} $<TARGET_FILE:ibx_proxyd_on_sim>
    env ${blackbox} --gtest_filter=-Gpu*)
add_proxy_test(file_limit native ${CMAKE_CURRENT_SOURCE_DIR}/../shm/under-file-limits
    ${with_daemon} $<TARGET_FILE:ibx_proxyd_on_sim> $<TARGET_FILE:transfer_from_c>)
add_proxy_test(slow_start native env IBX_TEST_DAEMON=$<TARGET_FILE:ibx_proxyd_on_sim>
    ${with_daemon} ${CMAKE_CURRENT_SOURCE_DIR}/slow-daemon
    env ${blackbox} --gtest_filter=MessagesBetweenProcesses.*)
add_proxy_test(soft_roce verbs ${PROJECT_SOURCE_DIR}/scripts/guest
    "${CMAKE_CURRENT_SOURCE_DIR}/in-guest ${PROJECT_BINARY_DIR}")
