/* What the examples share: error checks, discovery and waiting. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TIMEOUT_MS = 60000, LONGEST_TEXT = 256 };

static inline void check(long result, const char* what) {
    if (result >= 0) return;
    fprintf(stderr, "%s: %s\n", what, fi_strerror((int)-result));
    exit(1);
}

/* The address is the peer's, or with FI_SOURCE our own. */
static inline struct fi_info* find_ibx(enum fi_ep_type type, uint64_t caps, const char* host,
                                       const char* port, uint64_t flags) {
    struct fi_info* hints = fi_allocinfo();
    struct fi_info* info;
    hints->fabric_attr->prov_name = strdup("ibx");
    hints->ep_attr->type = type;
    hints->caps = caps;
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED;
    check(fi_getinfo(FI_VERSION(1, 17), host, port, flags, hints, &info), "fi_getinfo");
    fi_freeinfo(hints);
    return info;
}

/* Opens an endpoint and its completion queue. `partner` is its event queue or address vector. */
static inline struct fid_ep* open_endpoint(struct fid_domain* domain, struct fi_info* info,
                                           struct fid* partner, struct fid_cq** cq) {
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC};
    struct fid_ep* ep;
    check(fi_cq_open(domain, &attributes, cq, NULL), "fi_cq_open");
    check(fi_endpoint(domain, info, &ep, NULL), "fi_endpoint");
    check(fi_ep_bind(ep, partner, 0), "fi_ep_bind");
    check(fi_ep_bind(ep, &(*cq)->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_enable(ep), "fi_enable");
    return ep;
}

/* Sleeps until an operation completes, and returns its length. */
static inline size_t await_completion(struct fid_cq* cq) {
    struct fi_cq_msg_entry entry;
    struct fi_cq_err_entry error = {0};
    ssize_t result = fi_cq_sread(cq, &entry, 1, NULL, TIMEOUT_MS);
    if (result == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1) result = -error.err;
    check(result, "waiting for a completion");
    return entry.len;
}

/* Sleeps until a connection event of this type. Only a request comes with an fi_info. */
static inline struct fi_info* await_event(struct fid_eq* eq, uint32_t expected, int timeout_ms) {
    struct fi_eq_cm_entry entry;
    struct fi_eq_err_entry error = {0};
    uint32_t type;
    ssize_t result = fi_eq_sread(eq, &type, &entry, sizeof entry, timeout_ms, 0);
    if (result == -FI_EAVAIL && fi_eq_readerr(eq, &error, 0) > 0) result = -error.err;
    check(result, "waiting for a connection event");
    check(type == expected ? 0 : -FI_ECONNABORTED, "waiting for a connection event");
    return entry.info;
}

#endif
