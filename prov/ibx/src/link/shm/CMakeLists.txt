ibx_layer(ibx_shm
    connection.cpp copier.cpp direct_copier.cpp driver.cpp handshake.cpp listener.cpp names.cpp ring.cpp
    sealed_memory.cpp shm_link.cpp socket.cpp)
