#include "counting/verbs_tap.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <map>
#include <mutex>

namespace ibx::bench {
namespace {

bool tapping = false;
VerbsTally tally;
std::mutex drivers_mutex;
std::map<ibv_context*, ibv_context_ops> drivers;

const ibv_context_ops& driver_of(ibv_context* device) {
    const std::lock_guard lock(drivers_mutex);
    return drivers[device];
}

int post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) {
    ++tally.doorbells;
    for (const ibv_send_wr* request = chain; request != nullptr; request = request->next) {
        ++tally.work_requests;
        if (request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM) ++tally.frames;
    }
    return driver_of(queue_pair->context).post_send(queue_pair, chain, refused);
}

int poll_cq(ibv_cq* queue, int capacity, ibv_wc* completions) {
    const int count = driver_of(queue->context).poll_cq(queue, capacity, completions);
    if (count > 0) tally.cq_entries += count;
    return count;
}

void tap(ibv_context& device) {
    const std::lock_guard lock(drivers_mutex);
    drivers[&device] = device.ops;
    device.ops.post_send = post_send;
    device.ops.poll_cq = poll_cq;
}

} // namespace

VerbsTally& tap_verbs() {
    tapping = true;
    return tally;
}

} // namespace ibx::bench

// The program's definition comes before libibverbs', for every library in the process.
extern "C" [[gnu::visibility("default")]] ibv_context* ibv_open_device(ibv_device* device) {
    void* library = dlopen("libibverbs.so.1", RTLD_NOW);
    ibv_context* opened =
        reinterpret_cast<decltype(&ibv_open_device)>(dlsym(library, "ibv_open_device"))(device);
    if (opened != nullptr && ibx::bench::tapping) ibx::bench::tap(*opened);
    return opened;
}
