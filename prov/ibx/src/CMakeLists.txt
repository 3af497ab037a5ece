# Each layer is an object library, so that the tests can link the very objects that ship.
function(ibx_layer name)
    add_library(${name} OBJECT ${ARGN})
    target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/prov/ibx/src)
    target_link_libraries(${name} PUBLIC ibx_public_header Threads::Threads)
    # The hot paths count on inlining across a layer's files.
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

add_subdirectory(support)
add_subdirectory(memory)
add_subdirectory(link)

# The folders between link/ and ofi/ are one unit, as a small message passes through all of them.
file(GLOB core CONFIGURE_DEPENDS wire/*.cpp completion/*.cpp session/*.cpp session/rma/*.cpp session/setup/*.cpp
    match/*.cpp
    protocol/*.cpp worker/*.cpp)
list(FILTER core EXCLUDE REGEX invariants)
ibx_layer(ibx_core ${core} memory/regions.cpp memory/regions_on_gpus.cpp memory/gpu/reach.cpp)

if(BUILD_TESTING)
    ibx_layer(ibx_invariants worker/invariants.cpp)
    target_compile_options(ibx_invariants PRIVATE -UNDEBUG)
endif()

add_subdirectory(ofi)
