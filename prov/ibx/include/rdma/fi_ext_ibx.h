/* ibx's extensions to libfabric: statistics and the state dump. See fi_ibx(7). */
#ifndef FI_EXT_IBX_H
#define FI_EXT_IBX_H

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The name to give fi_open_ops(), on an endpoint, for a struct fi_ibx_ops. */
#define FI_IBX_OPS "ibx_ops_1"

struct fi_ibx_ops {
    size_t size;

    /* Reads one of the counts that FI_IBX_STATS=1 prints. Gives -FI_ENOENT for an unknown name. */
    int (*statistic)(struct fid_ep* ep, const char* name, uint64_t* value);

    /* These two write text as snprintf() does, and return its full length or a negative error. */
    ssize_t (*statistics)(struct fid_ep* ep, char* text, size_t size);
    ssize_t (*dump)(struct fid_ep* ep, char* text, size_t size);
};

#ifdef __cplusplus
}
#endif

#endif
