find_package(benchmark REQUIRED)

add_library(bench_harness OBJECT
    main.cpp
    options.cpp
    counting/counting.cpp
    counting/verbs_tap.cpp
    timing/case.cpp
    timing/latency_cases.cpp
    timing/one_sided_cases.cpp
    timing/partner.cpp
    timing/stream_cases.cpp
    timing/timing.cpp
    transport/buffers.cpp
    transport/cuda.cpp
    transport/mirror.cpp)
# Not -I, or the script named compare would hide the standard header.
target_compile_options(bench_harness PUBLIC -iquote${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(bench_harness PUBLIC benchmark::benchmark ibx_cuda_headers ${CMAKE_DL_LIBS})

# One program for each library, so that none is measured with another loaded.
function(add_bench_program name transport)
    add_executable(${name} transport/${transport}.cpp)
    target_link_libraries(${name} PRIVATE bench_harness ${ARGN})
    target_link_options(${name} PRIVATE LINKER:--export-dynamic-symbol=ibv_open_device)
endfunction()

add_bench_program(ibx_bench fabric PkgConfig::FABRIC)
add_bench_program(ibx_bench_verbs verbs PkgConfig::VERBS)
add_bench_program(ibx_bench_ipc_copy ipc_copy)

# UCX is optional: -DUCX_ROOT=PREFIX, or the environment variable of that name, says where it is.
find_package(UCX QUIET NO_MODULE)
if(UCX_FOUND)
    add_bench_program(ibx_bench_ucx ucx ucx::ucp ucx::ucs)
endif()

set(compare ${CMAKE_CURRENT_SOURCE_DIR}/compare --build ${PROJECT_BINARY_DIR} --rounds 1 --repeats 1
    --seconds 0.0001 --timeout 120)
add_test(NAME bench.driver COMMAND /usr/bin/python3 -B -m unittest driver.tests WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME bench.shm COMMAND ${compare} --link shm --only ibx ".*/(1|8|16|1000|65536)" iovec)
add_test(NAME bench.cuda COMMAND /usr/bin/python3 -B -m unittest driver.gpu_tests WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(bench.cuda PROPERTIES ENVIRONMENT IBX_BUILD=${PROJECT_BINARY_DIR})
set_tests_properties(bench.driver bench.shm bench.cuda PROPERTIES LABELS native TIMEOUT 300)

# An MPI that was built without a sanitizer cannot load a provider that was built with one.
if(NOT IBX_SANITIZE)
    add_test(NAME bench.mpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mpi --build ${PROJECT_BINARY_DIR} --openmpi /usr
        --only ibx,ob1 --rounds 1 --seconds 0.0001 --timeout 120)
    set_tests_properties(bench.mpi PROPERTIES LABELS mpi PROCESSORS 2 TIMEOUT 300)
endif()

# The recorded counts belong to one compiler and one set of flags.
if(CMAKE_BUILD_TYPE STREQUAL Release AND NOT IBX_SANITIZE AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64
   AND "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" MATCHES "^GNU 12\\.")
    set(count ${CMAKE_CURRENT_SOURCE_DIR}/count --build ${PROJECT_BINARY_DIR} --only ibx
        --baseline ${CMAKE_CURRENT_SOURCE_DIR}/baseline.json)
    foreach(link shm simulated)
        add_test(NAME bench.instructions.${link} COMMAND ${count} --link ${link})
        add_test(NAME bench.instructions.${link}.thread_safe COMMAND ${count} --link ${link} --thread-safe)
        set_tests_properties(bench.instructions.${link} bench.instructions.${link}.thread_safe
            PROPERTIES LABELS native TIMEOUT 300)
    endforeach()
    add_test(NAME bench.instructions.datagrams COMMAND ${count} --link simulated --only ibx-datagrams)
    add_test(NAME bench.instructions.mlx5 COMMAND ${count} --link mlx5 --only ibx,ibx-direct,raw)
    set_tests_properties(bench.instructions.datagrams bench.instructions.mlx5 PROPERTIES LABELS native TIMEOUT 300)
else()
    message(STATUS "bench.instructions is left out: its baseline is for GCC 12, Release, x86-64")
endif()

add_subdirectory(memory)
add_subdirectory(patterns)
add_subdirectory(threads)
