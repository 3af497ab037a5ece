/* Sends a text to msg_server over FI_EP_MSG and prints the answer. */
#include "example.h"

int main(int argc, char** argv) {
    if (argc != 4 || strlen(argv[3]) > LONGEST_TEXT) {
        fprintf(stderr, "usage: msg_client HOST PORT TEXT (at most %d bytes)\n", LONGEST_TEXT);
        return 2;
    }
    struct fi_info* info = find_ibx(FI_EP_MSG, FI_MSG, argv[1], argv[2], 0);
    struct fi_eq_attr eq_attributes = {.wait_obj = FI_WAIT_UNSPEC};
    struct fid_fabric* fabric;
    struct fid_eq* eq;
    struct fid_domain* domain;
    struct fid_cq* cq;
    check(fi_fabric(info->fabric_attr, &fabric, NULL), "fi_fabric");
    check(fi_eq_open(fabric, &eq_attributes, &eq, NULL), "fi_eq_open");
    check(fi_domain(fabric, info, &domain, NULL), "fi_domain");
    struct fid_ep* ep = open_endpoint(domain, info, &eq->fid, &cq);

    char answer[LONGEST_TEXT];
    check(fi_recv(ep, answer, sizeof answer, NULL, 0, NULL), "fi_recv");
    check(fi_connect(ep, info->dest_addr, NULL, 0), "fi_connect");
    await_event(eq, FI_CONNECTED, TIMEOUT_MS);

    check(fi_inject(ep, argv[3], strlen(argv[3]), 0), "fi_inject");
    printf("%.*s\n", (int)await_completion(cq), answer);

    check(fi_shutdown(ep, 0), "fi_shutdown");
    fi_close(&ep->fid);
    fi_close(&cq->fid);
    fi_close(&domain->fid);
    fi_close(&eq->fid);
    fi_close(&fabric->fid);
    fi_freeinfo(info);
    return 0;
}
