add_library(ibx_cuda_headers INTERFACE)
target_include_directories(ibx_cuda_headers INTERFACE .. ../../src)

# Stands in for the CUDA driver in a program that has this folder in LD_LIBRARY_PATH.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(ibx_sim_cuda SHARED
    allocation.cpp context.cpp control.cpp copy.cpp device.cpp driver.cpp ipc.cpp memory.cpp rdma.cpp storage.cpp
    stream.cpp vmm.cpp)
target_link_libraries(ibx_sim_cuda PUBLIC ibx_cuda_headers PRIVATE Threads::Threads)
target_link_options(ibx_sim_cuda PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
set_target_properties(ibx_sim_cuda PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cuda
    CXX_VISIBILITY_PRESET default LINK_DEPENDS ${exports})
