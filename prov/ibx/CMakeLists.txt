add_library(ibx_public_header INTERFACE)
target_include_directories(ibx_public_header INTERFACE include)
target_link_libraries(ibx_public_header INTERFACE PkgConfig::FABRIC)

add_subdirectory(src)
if(BUILD_TESTING)
    add_subdirectory(tests)
endif()
