ibx_layer(ibx_protocol
    address_table.cpp atomic_ops.cpp atomics.cpp background.cpp buffer.cpp bulk.cpp collective.cpp
    completion_queue.cpp
    connections.cpp directory.cpp dispatch.cpp endpoint.cpp engine.cpp event_queue.cpp frame.cpp hello.cpp
    inspect.cpp loss.cpp matching.cpp outbox.cpp parting.cpp receive.cpp regions.cpp report.cpp rma.cpp
    send.cpp shared_receives.cpp state_socket.cpp unexpected.cpp wakeup.cpp)
