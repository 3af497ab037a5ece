#include <stdlib.h>

#include "mpi_checks.h"

enum { kGap = -1 };

// Equal blocks of ints with gaps between them.
typedef struct {
    int blocks, block_length, stride;
} Layout;

typedef struct {
    char letter;
    double half;
    short triple[3];
} Record;

static MPI_Datatype commit_layout(Layout layout) {
    MPI_Datatype type;
    MPI_Type_vector(layout.blocks, layout.block_length, layout.stride, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static int extent(Layout layout) { return layout.blocks * layout.stride; }

static int value_at(Layout layout, int position, int sender) {
    const int block = position / layout.stride, offset = position % layout.stride;
    return offset < layout.block_length ? 7 * (block * layout.block_length + offset) + sender : kGap;
}

// The same ints leave in one layout and arrive in another; the gaps stay untouched.
static void check_reshaping(const Job* job, Layout from, Layout to) {
    int* out = allocate(extent(from) * sizeof(int));
    int* in = allocate(extent(to) * sizeof(int));
    for (int i = 0; i < extent(from); i++) out[i] = value_at(from, i, job->rank);
    for (int i = 0; i < extent(to); i++) in[i] = kGap;

    MPI_Datatype sent = commit_layout(from), received = commit_layout(to);
    MPI_Sendrecv(out, 1, sent, job->right, 0, in, 1, received, job->left, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < extent(to); i++) expect_equal("reshaped value", in[i], value_at(to, i, job->left));

    MPI_Type_free(&sent);
    MPI_Type_free(&received);
    free(out);
    free(in);
}

// MPICH passes a few large blocks to the provider as iovecs, and packs many small ones.
static void check_layouts(const Job* job, int ints) {
    const Layout layouts[] = {
        {1, ints, ints},
        {2, ints / 2, ints / 2 + 1},
        {8, ints / 8, ints / 8 + 3},
        {ints / 2, 2, 3},
    };
    const int count = sizeof layouts / sizeof *layouts;
    for (int from = 0; from < count; from++) {
        for (int to = 0; to < count; to++) check_reshaping(job, layouts[from], layouts[to]);
    }
}

static MPI_Datatype commit_record(void) {
    const int lengths[] = {1, 1, 3};
    const MPI_Aint offsets[] = {offsetof(Record, letter), offsetof(Record, half), offsetof(Record, triple)};
    const MPI_Datatype members[] = {MPI_CHAR, MPI_DOUBLE, MPI_SHORT};
    MPI_Datatype type;
    MPI_Type_create_struct(3, lengths, offsets, members, &type);
    MPI_Type_commit(&type);
    return type;
}

static void check_records(const Job* job) {
    enum { kRecords = 1000 };
    Record* records = allocate(kRecords * sizeof(Record));
    for (int i = 0; i < kRecords; i++) records[i] = (Record){'a' + i % 26, i / 2.0, {job->rank, 0, i}};

    MPI_Datatype type = commit_record();
    MPI_Sendrecv_replace(records, kRecords, type, job->right, 0, job->left, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
    for (int i = 0; i < kRecords; i++) {
        expect_equal("record letter", records[i].letter, 'a' + i % 26);
        expect_equal("record half", (long)(2 * records[i].half), i);
        expect_equal("record sender", records[i].triple[0], job->left);
        expect_equal("record index", records[i].triple[2], i);
    }
    MPI_Type_free(&type);
    free(records);
}

void check_datatypes(const Job* job) {
    check_layouts(job, 64);
    check_layouts(job, job->largest / 8);
    check_records(job);
}
