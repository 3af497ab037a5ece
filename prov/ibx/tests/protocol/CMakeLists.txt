add_executable(protocol_test
    cancel_test.cpp dormancy_test.cpp gate_test.cpp intake_test.cpp keys_test.cpp matching_test.cpp
    merge_test.cpp peer_state_test.cpp rendezvous_test.cpp)
target_include_directories(protocol_test PRIVATE ..)
target_link_libraries(protocol_test PRIVATE ibx_core ibx_invariants ibx_link ibx_memory ibx_support ibx_runtime GTest::gtest_main)
add_test(NAME protocol COMMAND protocol_test --gtest_brief=1)
set_tests_properties(protocol PROPERTIES LABELS native TIMEOUT 120)
