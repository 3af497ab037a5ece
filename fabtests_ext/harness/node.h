// An endpoint with everything it needs, and short forms of the calls that tests make most.
#pragma once

#include "harness/domain.h"
#include "harness/wait.h"

#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <deque>
#include <map>
#include <optional>

namespace ibx::test {

// A completion queue's entry, of either kind.
struct Completion : fi_cq_err_entry {
    fi_addr_t source = FI_ADDR_NOTAVAIL;
};

// The context of one operation.
using Operation = void*;

class Node {
public:
    explicit Node(const Options& options = {});
    // A further endpoint on a domain. `info` is that of a connection request, if the endpoint answers one.
    Node(std::shared_ptr<Domain> domain, const Options& options, fi_info* info = nullptr);
    Node(const Node&) = delete;
    // Fails the test if a link other than the one in FI_IBX_LINK carried frames.
    ~Node();

    [[nodiscard]] fid_ep* ep() const { return endpoint.get(); }
    [[nodiscard]] const fi_info& info() const { return *domain->info; }
    [[nodiscard]] Address name() const { return Address::of(&endpoint->fid); }
    fi_addr_t insert(const Address& address);
    Region expose(Buffer memory, uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE) {
        return domain->expose(memory, access);
    }

    // Null, but for GPU memory under FI_MR_HMEM.
    [[nodiscard]] void** descriptors(View memory) const { return domain->descriptors_for(memory); }
    [[nodiscard]] void** descriptors(const Scattered& pieces) const { return descriptors(pieces.storage()); }
    [[nodiscard]] void* descriptor(View memory) const;

    // These post with those descriptors, and retry until the call is accepted. `flags` add to FI_COMPLETION.
    Operation send(fi_addr_t to, View message, uint64_t tag, uint64_t flags = 0, Where where = {});
    Operation receive(Buffer buffer, uint64_t tag, uint64_t ignore = 0, fi_addr_t from = FI_ADDR_UNSPEC,
                      Where where = {});
    Operation write(fi_addr_t to, View bytes, Remote target, uint64_t flags = 0, Where where = {});
    Operation read(fi_addr_t from, Buffer buffer, Remote source, uint64_t flags = 0, Where where = {});
    void inject(fi_addr_t to, View message, uint64_t tag, Where where = {});
    // A fresh context for any other call.
    Operation operation() { return &contexts_.emplace_back(); }
    // Gives call() a fresh context, and retries until it is accepted.
    Operation start(const std::function<long(Operation)>& call, Where where = {});

    // Waits for the operation's entry, which may be an error.
    Completion outcome(Operation operation, Where where = {});
    // The same, but an error fails.
    Completion finish(Operation operation, Where where = {});
    // Waits for the oldest entry not yet taken.
    Completion next(Where where = {});
    [[nodiscard]] bool has_finished(Operation operation);
    // How many entries have arrived and not been taken.
    size_t pending();

    // Waits until a message with this tag could be received, and describes it.
    Completion await_arrival(uint64_t tag, Where where = {});

    // Takes the node out of, or back into, the progress that waits drive.
    void pause() { driven_.reset(); }
    void resume() { driven_.emplace(cq.get()); }

    [[nodiscard]] uint64_t statistic(const char* name) const;
    [[nodiscard]] std::string dump() const;
    // Whether the dump shows that a peer asks this of the node: "none", "envelopes_only" or "refuse_sends".
    [[nodiscard]] bool has_pushback(const std::string& level) const {
        return dump().find(" pushback=" + level) != std::string::npos;
    }
    [[nodiscard]] fid_cntr* counter(uint64_t kind) const { return counters.at(kind).get(); }

    std::shared_ptr<Domain> domain;
    Owned<fid_av> av; // FI_EP_RDM only
    Owned<fid_eq> eq; // FI_EP_MSG only
    Owned<fid_cq> cq;
    std::map<uint64_t, Owned<fid_cntr>> counters;
    Owned<fid_ep> endpoint;

private:
    void open_queues(const Options& options);
    void bind_queues(const Options& options);
    void collect();
    void audit_links() const;

    std::string link_;
    std::deque<fi_context2> contexts_;
    std::deque<Completion> arrived_;
    std::optional<Driven> driven_;
};

// The state dump of any endpoint.
std::string dump(fid_ep* ep);

// Takes one entry from a queue of tagged format, if it has one.
std::optional<Completion> read_entry(fid_cq* cq);

// Sends one patterned message and checks what arrives.
void exchange(Node& sender, fi_addr_t to, Node& receiver, size_t size, Where where = {});

// How many frames the link in FI_IBX_LINK has carried for the nodes closed so far.
uint64_t frames_on_chosen_link();
// How many bytes each path for GPU memory has carried for them, by the name of its statistic.
std::map<std::string, uint64_t> bytes_on_gpu_paths();

} // namespace ibx::test
