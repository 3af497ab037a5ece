add_library(ibx_cuda_headers INTERFACE)
target_include_directories(ibx_cuda_headers INTERFACE .. ../../src)

# Stands in for the CUDA driver in a program that has this folder in LD_LIBRARY_PATH.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(ibx_sim_cuda SHARED
    allocation.cpp context.cpp control.cpp copy.cpp device.cpp driver.cpp ipc.cpp memory.cpp open_mpi.cpp rdma.cpp
    storage.cpp stream.cpp vmm.cpp)
target_link_libraries(ibx_sim_cuda PUBLIC ibx_cuda_headers PRIVATE Threads::Threads)
target_link_options(ibx_sim_cuda PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
set_target_properties(ibx_sim_cuda PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cuda
    CXX_VISIBILITY_PRESET default LINK_DEPENDS ${exports})

add_executable(sim_cuda_test
    ../sim/test/rig.cpp test/adapter_test.cpp test/copies_test.cpp test/ipc_test.cpp test/memory_test.cpp)
target_link_libraries(sim_cuda_test PRIVATE ibx_sim ibx_sim_cuda ibx_harness)
add_test(NAME sim_cuda COMMAND sim_cuda_test --gtest_brief=1)
set_tests_properties(sim_cuda PROPERTIES LABELS "native;threads" TIMEOUT 120)

# cuda_functions.h includes api.h with a prefix on each function, and lists them.
foreach(header ../../src/memory/gpu/cuda_abi.h api.h)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(READ ${header} text)
    string(REGEX MATCHALL "\nResult cu[A-Za-z0-9_]+" declarations "${text}")
    foreach(declaration ${declarations})
        string(REPLACE "\nResult " "" name "${declaration}")
        string(APPEND prefixed "#define ${name} ibx_${name}\n")
        string(APPEND restored "#undef ${name}\n")
        string(APPEND listed " visit(${name})")
    endforeach()
endforeach()
file(CONFIGURE OUTPUT cuda_functions.h
    CONTENT "${prefixed}#include \"cuda/api.h\"\n${restored}#define EACH_CUDA_FUNCTION(visit)${listed}\n")

find_file(IBX_CUDA_HEADER cuda.h HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES include
    DOC "The CUDA toolkit's cuda.h, with which a test compares ibx's declarations")
add_executable(cuda_abi_test test/abi_test.cpp)
target_include_directories(cuda_abi_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(cuda_abi_test PRIVATE -O0)
target_compile_definitions(cuda_abi_test PRIVATE IBX_SIMULATED_DRIVER="$<TARGET_FILE:ibx_sim_cuda>"
    $<$<BOOL:${IBX_CUDA_HEADER}>:IBX_CUDA_HEADER="${IBX_CUDA_HEADER}">)
target_link_libraries(cuda_abi_test PRIVATE ibx_cuda_headers GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(cuda_abi_test ibx_sim_cuda)
add_test(NAME cuda_abi COMMAND cuda_abi_test --gtest_brief=1)
set_tests_properties(cuda_abi PROPERTIES LABELS "native;parallel" TIMEOUT 60)
