add_executable(shm_link_test
    bad_peer_test.cpp connect_test.cpp copier_test.cpp descriptors_test.cpp frames_test.cpp rig.cpp
    sleep_test.cpp transfer_test.cpp)
target_link_libraries(shm_link_test PRIVATE ibx_shm ibx_memory ibx_support ibx_runtime ibx_harness)
add_test(NAME shm.link COMMAND shm_link_test --gtest_brief=1)
set_tests_properties(shm.link PROPERTIES LABELS native TIMEOUT 300)
add_test(NAME shm.threads COMMAND shm_link_test --gtest_filter=SleepThreads.*)
set_tests_properties(shm.threads PROPERTIES LABELS threads TIMEOUT 300)

add_executable(transfer_from_c transfer.c)
target_include_directories(transfer_from_c PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(transfer_from_c PRIVATE PkgConfig::FABRIC)
add_dependencies(transfer_from_c ibx)
add_test(NAME shm.file_limit COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/under-file-limits $<TARGET_FILE:transfer_from_c>)
set_tests_properties(shm.file_limit PROPERTIES LABELS native TIMEOUT 300
    ENVIRONMENT "FI_PROVIDER_PATH=${PROJECT_BINARY_DIR};FI_IBX_LINK=shm")
