/* Serves one client over FI_EP_MSG: returns its text in capitals.
 * Usage: msg_server [HOST [PORT]]. It prints the host and port to give msg_client. */
#include "example.h"

#include <ctype.h>
#include <netdb.h>

static void print_address(struct fid_pep* listener) {
    struct sockaddr_storage address;
    size_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    check(fi_getname(&listener->fid, &address, &size), "fi_getname");
    getnameinfo((struct sockaddr*)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    printf("%s %s\n", host, port);
    fflush(stdout);
}

static void serve(struct fid_fabric* fabric, struct fid_eq* eq, struct fi_info* request) {
    struct fid_domain* domain;
    struct fid_cq* cq;
    check(fi_domain(fabric, request, &domain, NULL), "fi_domain");
    struct fid_ep* ep = open_endpoint(domain, request, &eq->fid, &cq);

    char text[LONGEST_TEXT];
    check(fi_recv(ep, text, sizeof text, NULL, 0, NULL), "fi_recv");
    check(fi_accept(ep, NULL, 0), "fi_accept");
    await_event(eq, FI_CONNECTED, TIMEOUT_MS);

    const size_t length = await_completion(cq);
    for (size_t i = 0; i < length; i++) text[i] = (char)toupper((unsigned char)text[i]);
    check(fi_inject(ep, text, length, 0), "fi_inject");
    await_event(eq, FI_SHUTDOWN, TIMEOUT_MS);

    fi_close(&ep->fid);
    fi_close(&cq->fid);
    fi_close(&domain->fid);
}

int main(int argc, char** argv) {
    const char* host = argc > 1 ? argv[1] : NULL;
    const char* port = argc > 2 ? argv[2] : NULL;
    struct fi_info* info = find_ibx(FI_EP_MSG, FI_MSG, host, port, host ? FI_SOURCE : 0);
    struct fi_eq_attr eq_attributes = {.wait_obj = FI_WAIT_UNSPEC};
    struct fid_fabric* fabric;
    struct fid_eq* eq;
    struct fid_pep* listener;
    check(fi_fabric(info->fabric_attr, &fabric, NULL), "fi_fabric");
    check(fi_eq_open(fabric, &eq_attributes, &eq, NULL), "fi_eq_open");
    check(fi_passive_ep(fabric, info, &listener, NULL), "fi_passive_ep");
    check(fi_pep_bind(listener, &eq->fid, 0), "fi_pep_bind");
    check(fi_listen(listener), "fi_listen");
    print_address(listener);

    struct fi_info* request = await_event(eq, FI_CONNREQ, -1);
    serve(fabric, eq, request);

    fi_freeinfo(request);
    fi_close(&listener->fid);
    fi_close(&eq->fid);
    fi_close(&fabric->fid);
    fi_freeinfo(info);
    return 0;
}
