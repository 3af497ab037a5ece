ibx_layer(ibx_link drivers.cpp link_set.cpp self/self_link.cpp)
add_subdirectory(shm)
add_subdirectory(verbs)
add_subdirectory(proxy)
