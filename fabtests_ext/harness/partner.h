#pragma once

#include "harness/child.h"
#include "harness/environment.h"
#include "harness/node.h"

namespace ibx::test {

// An FI_EP_RDM endpoint in another process, which runs body(Node& node, fi_addr_t parent, Pipe& pipe).
// It and `local` have each other's addresses.
class Partner : public Child {
public:
    template <class Body>
    Partner(Node& local, const Options& options, Body body)
        : Child([=](Pipe& pipe) {
              const Setting link("FI_IBX_LINK", peer_link(false).c_str());
              Node node(options);
              pipe.send(node.name());
              body(node, node.insert(pipe.receive<Address>()), pipe);
          }),
          name(receive<Address>()),
          address(local.insert(name)) {
        send(local.name());
    }

    Address name;
    fi_addr_t address;
};

} // namespace ibx::test
