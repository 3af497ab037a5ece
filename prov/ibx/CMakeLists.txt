add_library(ibx_public_header INTERFACE)
target_include_directories(ibx_public_header INTERFACE include)
target_link_libraries(ibx_public_header INTERFACE PkgConfig::FABRIC)

add_subdirectory(src)

# All of the provider but its clock (ibx_runtime) and the verbs libraries.
set(IBX_LAYERS ibx_ofi ibx_core ibx_link ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support)

# The service thread and the fork handlers outlive libfabric's dlclose, hence nodelete.
function(ibx_provider name folder exports)
    add_library(${name} SHARED src/support/threads/thread_storage.cpp)
    target_link_libraries(${name} PRIVATE ${IBX_LAYERS} ibx_runtime ${ARGN})
    target_link_options(${name} PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
    # With its own copy of the C++ library, thread_storage.cpp covers that library's storage too.
    if(NOT IBX_SANITIZE)
        target_link_options(${name} PRIVATE -static-libstdc++)
    endif()
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ibx-fi LIBRARY_OUTPUT_DIRECTORY ${folder} LINK_DEPENDS ${exports})
endfunction()

ibx_provider(ibx ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/exports.map PkgConfig::VERBS)
add_subdirectory(tools)

if(BUILD_TESTING)
    add_subdirectory(tests)
    ibx_provider(ibx_on_sim ${PROJECT_BINARY_DIR}/sim ${CMAKE_CURRENT_SOURCE_DIR}/tests/sim/exports.map ibx_sim)
endif()
