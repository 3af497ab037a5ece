ibx_layer(ibx_support
    device_list.cpp
    address.cpp biased_lock.cpp failure.cpp fork.cpp handles.cpp interfaces.cpp log.cpp parse.cpp service.cpp
    settings.cpp siphash.cpp statistics.cpp text.cpp thread.cpp unix_socket.cpp)

# Apart, so that the simulation can put a virtual clock in its place.
ibx_layer(ibx_runtime runtime.cpp)
