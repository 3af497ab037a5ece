add_executable(shm_link_test
    bad_peer_test.cpp connect_test.cpp copier_test.cpp frames_test.cpp rig.cpp sleep_test.cpp transfer_test.cpp)
target_link_libraries(shm_link_test PRIVATE ibx_shm ibx_memory ibx_support ibx_runtime ibx_harness)
add_test(NAME shm.link COMMAND shm_link_test --gtest_brief=1)
set_tests_properties(shm.link PROPERTIES LABELS native TIMEOUT 300)
add_test(NAME shm.threads COMMAND shm_link_test --gtest_filter=SleepThreads.*)
set_tests_properties(shm.threads PROPERTIES LABELS threads TIMEOUT 300)
