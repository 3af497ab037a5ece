# Apart from main(), so that the tests can run the daemon on the simulated adapter.
ibx_layer(ibx_daemon
    adapters.cpp client.cpp client_listening.cpp daemon.cpp server_socket.cpp loop.cpp options.cpp process.cpp relay.cpp)
target_include_directories(ibx_daemon INTERFACE ..)
target_compile_definitions(ibx_daemon PRIVATE IBX_VERSION="${PROJECT_VERSION}")

add_executable(ibx_proxyd main.cpp)
target_link_libraries(ibx_proxyd PRIVATE
    ibx_daemon ibx_proxy ibx_shm ibx_verbs ibx_memory ibx_support ibx_runtime PkgConfig::VERBS)
