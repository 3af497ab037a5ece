/* Sends long messages between two endpoints and checks them, as an ordinary user and with no C++ runtime. */
#include <stdint.h>
#include <unistd.h>

#include "example.h"

enum { SIZE = 8 << 20, ROUNDS = 3 };

int main(void) {
    static uint32_t message[SIZE / sizeof(uint32_t)], received[SIZE / sizeof(uint32_t)];
    struct fi_info* info = find_ibx(FI_EP_RDM, FI_MSG, NULL, NULL, 0);
    const char* user = getenv("IBX_TEST_USER");
    if (geteuid() == 0) check(setuid(user ? (uid_t)atoi(user) : 65534), "setuid");

    struct fid_fabric* fabric;
    struct fid_domain* domain;
    struct fid_av* av;
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    check(fi_fabric(info->fabric_attr, &fabric, NULL), "fi_fabric");
    check(fi_domain(fabric, info, &domain, NULL), "fi_domain");
    check(fi_av_open(domain, &table, &av, NULL), "fi_av_open");

    struct fid_ep* ep[2];
    struct fid_cq* cq[2];
    for (int side = 0; side < 2; ++side) {
        char name[64];
        size_t size = sizeof name;
        ep[side] = open_endpoint(domain, info, &av->fid, &cq[side]);
        check(fi_getname(&ep[side]->fid, name, &size), "fi_getname");
        check(fi_av_insert(av, name, 1, NULL, 0, NULL), "fi_av_insert");
    }
    for (int round = 0; round < ROUNDS; ++round) {
        const int from = round % 2, to = 1 - from;
        for (size_t i = 0; i < SIZE / sizeof *message; ++i) message[i] = i + round;
        check(fi_recv(ep[to], received, SIZE, NULL, FI_ADDR_UNSPEC, NULL), "fi_recv");
        check(fi_send(ep[from], message, SIZE, NULL, to, NULL), "fi_send");
        await_completion(cq[from]);
        await_completion(cq[to]);
        check(memcmp(message, received, SIZE) == 0 ? 0 : -FI_EIO, "comparing the message");
    }

    struct fid* opened[] = {&ep[0]->fid, &ep[1]->fid,  &cq[0]->fid, &cq[1]->fid,
                            &av->fid,    &domain->fid, &fabric->fid};
    for (size_t i = 0; i < sizeof opened / sizeof opened[0]; ++i) check(fi_close(opened[i]), "fi_close");
    fi_freeinfo(info);
    return 0;
}
