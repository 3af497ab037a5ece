/* Writes to another endpoint's memory over FI_EP_RDM, and reads it back.
 * Both endpoints live in this process. Separate processes would pass the name, address and key to each other
 * by some other means, such as their launcher. */
#include "example.h"

int main(void) {
    struct fi_info* info = find_ibx(FI_EP_RDM, FI_RMA, NULL, NULL, 0);
    struct fi_av_attr av_attributes = {.type = FI_AV_TABLE};
    struct fid_fabric* fabric;
    struct fid_domain* domain;
    struct fid_av* av;
    struct fid_cq *target_cq, *cq;
    check(fi_fabric(info->fabric_attr, &fabric, NULL), "fi_fabric");
    check(fi_domain(fabric, info, &domain, NULL), "fi_domain");
    check(fi_av_open(domain, &av_attributes, &av, NULL), "fi_av_open");
    struct fid_ep* target = open_endpoint(domain, info, &av->fid, &target_cq);
    struct fid_ep* initiator = open_endpoint(domain, info, &av->fid, &cq);

    /* The target exposes its memory, and has nothing more to do. */
    char memory[LONGEST_TEXT] = "";
    char name[64];
    size_t name_size = sizeof name;
    struct fid_mr* region;
    check(fi_mr_reg(domain, memory, sizeof memory, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL),
          "fi_mr_reg");
    check(fi_getname(&target->fid, name, &name_size), "fi_getname");
    const uint64_t address = (uintptr_t)memory;
    const uint64_t key = fi_mr_key(region);

    /* The initiator registers nothing. Delivery-complete means that the bytes are in the target's memory. */
    fi_addr_t peer;
    check(fi_av_insert(av, name, 1, &peer, 0, NULL) == 1 ? 0 : -FI_EINVAL, "fi_av_insert");
    char text[] = "written and read back";
    const struct iovec local = {text, sizeof text};
    const struct fi_rma_iov remote = {address, sizeof text, key};
    const struct fi_msg_rma request = {
        .msg_iov = &local, .iov_count = 1, .addr = peer, .rma_iov = &remote, .rma_iov_count = 1};
    check(fi_writemsg(initiator, &request, FI_DELIVERY_COMPLETE), "fi_writemsg");
    await_completion(cq);

    char copy[sizeof text] = "";
    check(fi_read(initiator, copy, sizeof copy, NULL, peer, address, key, NULL), "fi_read");
    await_completion(cq);
    puts(copy);

    struct fid* const objects[] = {&initiator->fid, &target->fid, &region->fid, &cq->fid,
                                   &target_cq->fid, &av->fid,     &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof objects / sizeof objects[0]; i++) check(fi_close(objects[i]), "fi_close");
    fi_freeinfo(info);
    return 0;
}
