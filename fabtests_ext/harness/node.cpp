#include "harness/node.h"

#include "harness/environment.h"

#include <gtest/gtest.h>
#include <rdma/fi_ext_ibx.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <atomic>

namespace ibx::test {
namespace {

std::atomic<uint64_t> chosen_link_frames;

struct GpuPath {
    const char* statistic;
    std::atomic<uint64_t> bytes = 0;
} gpu_paths[] = {{"gpu_ipc_bytes"}, {"gpu_rdma_bytes"}, {"gpu_staged_bytes"}};

const fi_ibx_ops& extension(fid_ep* ep) {
    void* ops = nullptr;
    check(fi_open_ops(&ep->fid, FI_IBX_OPS, 0, &ops, nullptr));
    return *static_cast<fi_ibx_ops*>(ops);
}

iovec iov_of(View bytes) { return {const_cast<uint8_t*>(bytes.data()), bytes.size()}; }

Operation start_rma(Node& node, decltype(fi_writemsg) call, fi_addr_t peer, View local, Remote remote,
                    uint64_t flags, Where where) {
    const iovec piece = iov_of(local);
    const fi_rma_iov range{remote.address, local.size(), remote.key};
    Operation started = node.operation();
    const fi_msg_rma request{&piece, node.descriptors(local), 1, peer, &range, 1, started, 0};
    post([&] { return call(node.ep(), &request, flags | FI_COMPLETION); }, where);
    return started;
}

} // namespace

Node::Node(const Options& options)
    : Node(std::make_shared<Domain>(first_info(hints_for(options).get())), options) {}

Node::Node(std::shared_ptr<Domain> shared, const Options& options, fi_info* info)
    : domain(std::move(shared)), link_(variable("FI_IBX_LINK")) {
    open_queues(options);
    check(
        fi_endpoint(domain->domain.get(), info != nullptr ? info : domain->info.get(), out(endpoint), this));
    bind_queues(options);
    if (options.enable) check(fi_enable(ep()));
    resume();
}

Node::~Node() {
    if (!endpoint) return;
    EXPECT_NO_THROW(audit_links());
    EXPECT_EQ(try_close(endpoint), 0);
}

void Node::open_queues(const Options& options) {
    fi_cq_attr cq_attributes{.size = options.cq_size, .format = options.cq_format, .wait_obj = options.wait};
    check(fi_cq_open(domain->domain.get(), &cq_attributes, out(cq), nullptr));
    if (options.type == FI_EP_RDM) {
        fi_av_attr attributes{.type = options.av_type};
        check(fi_av_open(domain->domain.get(), &attributes, out(av), nullptr));
    } else {
        fi_eq_attr attributes{.wait_obj = FI_WAIT_UNSPEC};
        check(fi_eq_open(domain->fabric.get(), &attributes, out(eq), nullptr));
    }
    for (const uint64_t kind : {FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE})
        if ((options.counted & kind) != 0) counters[kind] = domain->open_counter();
}

void Node::bind_queues(const Options& options) {
    check(fi_ep_bind(ep(), av ? &av->fid : &eq->fid, 0));
    check(fi_ep_bind(ep(), &cq->fid,
                     FI_TRANSMIT | FI_RECV | (options.selective ? FI_SELECTIVE_COMPLETION : 0)));
    for (const auto& [kind, counter] : counters) check(fi_ep_bind(ep(), &counter->fid, kind));
}

void Node::audit_links() const {
    if (places_buffers()) {
        for (GpuPath& path : gpu_paths) path.bytes += statistic(path.statistic);
    }
    if (link_.empty() || link_ == "auto") return;
    for (const std::string link : {"verbs", "shm", "proxy"}) {
        const uint64_t frames = statistic((link + "_frames").c_str());
        if (link == link_)
            chosen_link_frames += frames;
        else
            EXPECT_EQ(frames, 0U) << "frames went by " << link << " although FI_IBX_LINK is " << link_;
    }
    if (link_ == "verbs" && on_datagrams() && variable("IBX_TEST_NEEDS_TRAFFIC") == "1") {
        EXPECT_EQ(statistic("verbs_work_requests"), 0U) << "a queue pair was used in place of datagrams";
    }
}

fi_addr_t Node::insert(const Address& address) {
    fi_addr_t inserted = FI_ADDR_NOTAVAIL;
    require(check(fi_av_insert(av.get(), &address.storage, 1, &inserted, 0, nullptr)) == 1,
            "the address is inserted");
    return inserted;
}

void* Node::descriptor(View memory) const {
    void** all = descriptors(memory);
    return all != nullptr ? *all : nullptr;
}

Operation Node::start(const std::function<long(Operation)>& call, Where where) {
    Operation started = operation();
    post([&] { return call(started); }, where);
    return started;
}

Operation Node::send(fi_addr_t to, View message, uint64_t tag, uint64_t flags, Where where) {
    const iovec piece = iov_of(message);
    Operation started = operation();
    const fi_msg_tagged request{&piece, descriptors(message), 1, to, tag, 0, started, 0};
    post([&] { return fi_tsendmsg(ep(), &request, flags | FI_COMPLETION); }, where);
    return started;
}

Operation Node::receive(Buffer buffer, uint64_t tag, uint64_t ignore, fi_addr_t from, Where where) {
    const iovec piece = iov_of(buffer);
    Operation started = operation();
    const fi_msg_tagged request{&piece, descriptors(buffer), 1, from, tag, ignore, started, 0};
    post([&] { return fi_trecvmsg(ep(), &request, FI_COMPLETION); }, where);
    return started;
}

Operation Node::write(fi_addr_t to, View bytes, Remote target, uint64_t flags, Where where) {
    return start_rma(*this, fi_writemsg, to, bytes, target, flags, where);
}

Operation Node::read(fi_addr_t from, Buffer buffer, Remote source, uint64_t flags, Where where) {
    return start_rma(*this, fi_readmsg, from, buffer, source, flags, where);
}

void Node::inject(fi_addr_t to, View message, uint64_t tag, Where where) {
    post([&] { return fi_tinject(ep(), message.data(), message.size(), to, tag); }, where);
}

std::optional<Completion> read_entry(fid_cq* cq) {
    Completion entry{};
    // An error entry begins with the fields of a tagged one.
    const ssize_t count = fi_cq_readfrom(cq, static_cast<fi_cq_err_entry*>(&entry), 1, &entry.source);
    if (count == -FI_EAGAIN) return std::nullopt;
    if (count != -FI_EAVAIL) {
        require(check(count) == 1, "a read gives one entry");
        return entry;
    }
    const ssize_t errors = fi_cq_readerr(cq, &entry, 0);
    if (errors == -FI_EAGAIN) return std::nullopt; // Another thread took it.
    require(check(errors) == 1 && entry.err > 0, "an error entry holds a positive code");
    return entry;
}

void Node::collect() {
    while (const auto entry = read_entry(cq.get())) arrived_.push_back(*entry);
}

bool Node::has_finished(Operation operation) {
    const auto arrived = [&] {
        return std::any_of(arrived_.begin(), arrived_.end(),
                           [&](const Completion& entry) { return entry.op_context == operation; });
    };
    if (arrived()) return true;
    collect();
    return arrived();
}

Completion Node::outcome(Operation operation, Where where) {
    wait_until(
        "the operation completes", [&] { return has_finished(operation); }, where);
    const auto found = std::find_if(arrived_.begin(), arrived_.end(),
                                    [&](const Completion& entry) { return entry.op_context == operation; });
    const Completion entry = *found;
    arrived_.erase(found);
    return entry;
}

Completion Node::finish(Operation operation, Where where) {
    const Completion entry = outcome(operation, where);
    if (entry.err != 0) fail(std::string("the operation failed: ") + fi_strerror(entry.err), where);
    return entry;
}

Completion Node::next(Where where) {
    wait_until(
        "a completion arrives", [&] { return !arrived_.empty() || pending() > 0; }, where);
    return outcome(arrived_.front().op_context, where);
}

size_t Node::pending() {
    collect();
    return arrived_.size();
}

Completion Node::await_arrival(uint64_t tag, Where where) {
    const fi_msg_tagged probe{nullptr, nullptr, 0, FI_ADDR_UNSPEC, tag, 0, operation(), 0};
    Completion entry{};
    const auto found = [&] {
        post([&] { return fi_trecvmsg(ep(), &probe, FI_PEEK | FI_COMPLETION); }, where);
        entry = outcome(probe.context, where);
        return entry.err != FI_ENOMSG;
    };
    wait_until("the message arrives", found, where);
    check(-entry.err, where);
    return entry;
}

uint64_t Node::statistic(const char* name) const {
    uint64_t value = 0;
    check(extension(ep()).statistic(ep(), name, &value));
    return value;
}

std::string Node::dump() const { return test::dump(ep()); }

std::string dump(fid_ep* ep) {
    std::string text(64 * kKiB, '\0');
    text.resize(std::min<size_t>(check(extension(ep).dump(ep, text.data(), text.size())), text.size()));
    return text;
}

void exchange(Node& sender, fi_addr_t to, Node& receiver, size_t size, Where where) {
    constexpr uint64_t kTag = 0xE8C4A26E;
    static std::atomic<uint64_t> seeds;
    const uint64_t seed = ++seeds;
    const Payload message(size, seed);
    Payload buffer(size);
    Operation received = receiver.receive(buffer, kTag, 0, FI_ADDR_UNSPEC, where);
    sender.finish(sender.send(to, message, kTag, 0, where), where);
    require(receiver.finish(received, where).len == size, "the whole message arrives", where);
    check_pattern(buffer, seed, where);
}

uint64_t frames_on_chosen_link() { return chosen_link_frames; }

std::map<std::string, uint64_t> bytes_on_gpu_paths() {
    std::map<std::string, uint64_t> all;
    for (const GpuPath& path : gpu_paths) all[path.statistic] = path.bytes;
    return all;
}

} // namespace ibx::test
