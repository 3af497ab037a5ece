#include "counting/verbs_tap.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <map>
#include <mutex>

namespace ibx::bench {
namespace {

bool tapping = false;
VerbsTally tally;
std::mutex drivers_mutex;
std::map<ibv_context*, verbs_context> drivers;

const verbs_context& driver_of(ibv_context* device) {
    const std::lock_guard lock(drivers_mutex);
    return drivers[device];
}

int post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) {
    ++tally.doorbells;
    for (const ibv_send_wr* request = chain; request != nullptr; request = request->next) {
        ++tally.work_requests;
        if (request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM) ++tally.frames;
    }
    return driver_of(queue_pair->context).context.ops.post_send(queue_pair, chain, refused);
}

int poll_cq(ibv_cq* queue, int capacity, ibv_wc* completions) {
    const int count = driver_of(queue->context).context.ops.poll_cq(queue, capacity, completions);
    if (count > 0) tally.cq_entries += count;
    return count;
}

// The tap sees only the plain verbs, so it refuses the queues with which ibx would use others.
ibv_qp* create_plain_qp(ibv_context* device, ibv_qp_init_attr_ex* wanted) {
    errno = EOPNOTSUPP;
    if ((wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) return nullptr;
    return driver_of(device).create_qp_ex(device, wanted);
}

ibv_cq_ex* create_plain_cq(ibv_context* device, ibv_cq_init_attr_ex* wanted) {
    errno = EOPNOTSUPP;
    if ((wanted->wc_flags & IBV_WC_EX_WITH_QP_NUM) != 0) return nullptr;
    return driver_of(device).create_cq_ex(device, wanted);
}

void tap(ibv_context& device) {
    const std::lock_guard lock(drivers_mutex);
    verbs_context& extended = *verbs_get_ctx(&device);
    drivers[&device] = extended;
    extended.create_qp_ex = create_plain_qp;
    extended.create_cq_ex = create_plain_cq;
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
