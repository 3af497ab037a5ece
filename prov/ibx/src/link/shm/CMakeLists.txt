ibx_layer(ibx_shm
    advisor.cpp connection.cpp connection_copying.cpp connection_setup.cpp copier.cpp cma_copier.cpp driver.cpp
    foreign_fd.cpp handshake.cpp invitations.cpp listener.cpp names.cpp ring.cpp sealed_memory.cpp
    shm_link.cpp socket.cpp)
