# The verbs libraries are not linked here, because test builds put the simulated adapter in their place.
ibx_layer(ibx_verbs
    adapter.cpp cm.cpp connection.cpp connection_setup.cpp contexts.cpp cq.cpp fork_guard.cpp
    listener.cpp loopback.cpp ports.cpp receive_queue.cpp resources.cpp send_queue.cpp
    transfer_queue.cpp verbs_link.cpp wire.cpp
    paths/data_path.cpp paths/mlx5/completion_ring.cpp paths/mlx5/direct_path.cpp paths/mlx5/library.cpp
    paths/mlx5/send_ring.cpp
    cm/path_cache.cpp cm/reaper.cpp
    udcm/channel.cpp udcm/exchange.cpp udcm/manager.cpp udcm/message.cpp udcm/port_tables.cpp udcm/transport.cpp
    udcm/ud_qp.cpp)
target_link_libraries(ibx_verbs PUBLIC ${CMAKE_DL_LIBS})
file(GLOB above CONFIGURE_DEPENDS ../datagram/*.cpp ../rails/*.cpp)
target_sources(ibx_verbs PRIVATE ${above})
# The verbs driver applies FI_IBX_DEVICES itself, so that it holds in ibx_proxyd too.
target_sources(ibx_verbs PRIVATE ../port_choice.cpp)
target_include_directories(ibx_verbs SYSTEM PUBLIC ${VERBS_INCLUDE_DIRS})
