# Linked in place of libibverbs and librdmacm. Its symbols are hidden, so libfabric's own providers keep the
# real libraries in the same process.
add_library(ibx_sim OBJECT
    addressing.cpp cm_id.cpp completion_queue.cpp control.cpp datagram.cpp device.cpp gpu_bus.cpp handshake.cpp
    names.cpp pinned_pages.cpp posting.cpp queue_pair.cpp region.cpp sidr.cpp transport.cpp world.cpp)
target_include_directories(ibx_sim PUBLIC .. ${VERBS_INCLUDE_DIRS})
target_link_libraries(ibx_sim PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_executable(sim_test
    test/rig.cpp test/connections_test.cpp test/datagrams_test.cpp test/loopback_test.cpp
    test/outages_test.cpp test/transfers_test.cpp)
target_compile_options(sim_test PRIVATE -O0)
target_link_libraries(sim_test PRIVATE ibx_sim GTest::gtest_main)
add_test(NAME sim COMMAND sim_test --gtest_brief=1)
set_tests_properties(sim PROPERTIES LABELS "native;threads" TIMEOUT 120)
