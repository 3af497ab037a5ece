ibx_layer(ibx_proxy daemon_socket.cpp driver.cpp proxy_link.cpp wire.cpp)
