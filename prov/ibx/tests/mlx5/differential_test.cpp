// The same seeded requests go through libmlx5 and through the direct path, and must leave the same bytes.
#include <random>

#include "mlx5/loop.h"

namespace ibx::verbs::test {
namespace {

using ByteVector = std::vector<std::byte>;

constexpr size_t kSegment = 16;
constexpr size_t kBlock = MLX5_SEND_WQE_BB;
constexpr size_t kTransfers = Bed::kBuffers * Bed::kBufferSize; // where their memory starts
constexpr std::byte kUntouched{0xee};

// One doorbell's worth: a single frame, or a chain.
class Post {
public:
    Post(Bed& bed, std::mt19937& dice, uint64_t& last_id) : bed_(bed), dice_(dice) {
        if (below(3) == 0) {
            frame_ = {&bed.memory[kTransfers + below(64)], 1 + below(below(2) ? 48 : kMostInlineBytes)};
            return;
        }
        requests_.resize(below(2) ? 1 : 2 + below(6));
        for (Request& request : requests_) {
            fill(request);
            request.wr.wr_id = ++last_id << 1 | 1;
            request.wr.next = &request == &requests_.back() ? nullptr : &(&request)[1].wr;
        }
        requests_.back().wr.send_flags |= IBV_SEND_SIGNALED;
    }

    void send(Loop& loop) {
        if (requests_.empty()) return loop.post_frame(frame_);
        loop.post_chain(requests_[0].wr);
    }

private:
    struct Request {
        ibv_send_wr wr;
        ibv_sge sges[kMaxFragments];
    };

    size_t below(size_t bound) { return dice_() % bound; }

    // Sources lie in the first 4 KiB of the transfers' memory, and sinks after it.
    void fill(Request& request) {
        constexpr ibv_wr_opcode kOpcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
        const ibv_wr_opcode opcode = kOpcodes[below(3)];
        const bool reads = opcode == IBV_WR_RDMA_READ;
        const size_t pieces =
            opcode == IBV_WR_RDMA_WRITE && below(8) == 0 ? 0 : 1 + below(2) * below(kMaxFragments);
        const bool inlined = !reads && pieces > 0 && below(2);
        for (ibv_sge& sge : std::span(request.sges, pieces)) {
            sge = bed_.piece(kTransfers + (reads ? 4096 : 0) + below(2048),
                             1 + below((inlined ? kMostInlineBytes : Bed::kBufferSize) / pieces));
        }
        request.wr = {.sg_list = request.sges,
                      .num_sge = int(pieces),
                      .opcode = opcode,
                      .send_flags = (inlined ? unsigned{IBV_SEND_INLINE} : 0) |
                                    (below(4) == 0 ? unsigned{IBV_SEND_SIGNALED} : 0),
                      .wr = {.rdma = {bed_.piece(kTransfers + (reads ? 0 : 8192) + below(2048), 0).addr,
                                      bed_.region->rkey}}};
    }

    Bed& bed_;
    std::mt19937& dice_;
    Bytes frame_;
    std::vector<Request> requests_;
};

// All that one post leaves for the adapter, and all that comes of it.
struct Trace {
    std::vector<ByteVector> wqes;
    uint32_t record;
    ByteVector doorbell; // both halves of the register
    std::vector<std::tuple<uint64_t, ibv_wc_status, ByteVector>> completions;
    ByteVector transferred;
    ByteVector receives;
    uint32_t receive_record;
};

class Tracer {
public:
    Tracer(Bed& bed, Way way) : bed_(bed), loop_(bed, way) {
        loop_.connect_to(loop_);
        take_receives(); // the first ones, which will be overwritten
    }

    Trace trace(Post& post) {
        const std::span doorbell(static_cast<std::byte*>(loop_.sends.bf.reg), 2 * loop_.sends.bf.size);
        const std::span sinks(&bed_.memory[kTransfers + 4096], 8192);
        std::memset(doorbell.data(), int(kUntouched), doorbell.size());
        std::memset(sinks.data(), int(kUntouched), sinks.size());
        post.send(loop_);

        Trace trace{.record = be32toh(loop_.sends.dbrec[MLX5_SND_DBR]),
                    .doorbell = {doorbell.begin(), doorbell.end()}};
        while (counter_ != trace.record) trace.wqes.push_back(take_wqe());
        for (const size_t half : {size_t{0}, doorbell.size() / 2})
            normalise_doorbell(std::span(trace.doorbell).subspan(half, doorbell.size() / 2));
        loop_.swap_arrivals();
        take_completions(trace);
        trace.transferred = {sinks.begin(), sinks.end()};
        trace.receives = take_receives();
        trace.receive_record = *loop_.receives.dbrec;
        return trace;
    }

private:
    // Checks the QP's number, which alone may differ, and then clears it.
    void clear_qp_number(std::byte* wqe) const {
        __be32 word = 0;
        std::memcpy(&word, wqe + 4, sizeof word);
        EXPECT_EQ(be32toh(word) >> 8, loop_.qp()->qp_num);
        std::memset(wqe + 4, 0, 3);
    }

    // Neither side writes a defined value after inline data, and the adapter reads none.
    static size_t defined_size(const std::byte* wqe) {
        const size_t size = size_t(wqe[7]) * kSegment;
        const size_t data = wqe[3] == std::byte{MLX5_OPCODE_SEND} ? kSegment : 2 * kSegment;
        if (data == size) return size;
        __be32 word = 0;
        std::memcpy(&word, wqe + data, sizeof word);
        return be32toh(word) & MLX5_INLINE_SEG ? data + sizeof word + (be32toh(word) & 0x3ff) : size;
    }

    ByteVector take_wqe() {
        const auto* ring = static_cast<std::byte*>(loop_.sends.sq.buf);
        ByteVector wqe;
        do {
            const std::byte* block = ring + counter_++ % loop_.sends.sq.wqe_cnt * kBlock;
            wqe.insert(wqe.end(), block, block + kBlock);
        } while (wqe.size() < size_t(wqe[7]) * kSegment);
        wqe.resize(defined_size(wqe.data()));
        clear_qp_number(wqe.data());
        return wqe;
    }

    // A half holds nothing, the first 8 bytes of a WQE, or all its blocks.
    void normalise_doorbell(std::span<std::byte> half) const {
        if (half[0] == kUntouched) return;
        clear_qp_number(half.data());
        if (half[8] == kUntouched) return;
        const size_t defined = defined_size(half.data());
        std::ranges::fill(half.subspan(defined, (kBlock - defined % kBlock) % kBlock), std::byte{0});
    }

    // The new WQEs of the SRQ, as the adapter finds them. Releases of libmlx5 differ in which free one they
    // take next, so the links are left out.
    ByteVector take_receives() {
        ByteVector wqes;
        for (; receives_taken_ != be32toh(*loop_.receives.dbrec); ++receives_taken_) {
            const auto* wqe = reinterpret_cast<const std::byte*>(&loop_.receive_wqe(next_receive_));
            wqes.insert(wqes.end(), wqe + 4, wqe + loop_.receives.stride);
            next_receive_ = be16toh(loop_.receive_wqe(next_receive_).next_wqe_index);
        }
        return wqes;
    }

    void take_completions(Trace& trace) {
        for (const ibv_wc& completion : loop_.take_completions()) {
            EXPECT_EQ(completion.qp_num, loop_.qp()->qp_num);
            const bool received = completion.wr_id % 2 == 0;
            std::byte* const data = received ? bed_.buffer(completion.wr_id >> 1) : nullptr;
            trace.completions.emplace_back(completion.wr_id, completion.status,
                                           ByteVector(data, data + (received ? completion.byte_len : 0)));
            if (!received) continue;
            std::memset(data, int(kUntouched), Bed::kBufferSize);
            loop_.post_receive(completion.wr_id >> 1);
        }
    }

    Bed& bed_;
    Loop loop_;
    uint16_t counter_ = 0;
    uint16_t receives_taken_ = 0;
    uint16_t next_receive_ = 0;
};

// Gives `compare` the traces of `way` and of libmlx5's plain verbs, until so many blocks have been posted.
void run(Way way, size_t blocks, auto compare) {
    Bed bed;
    std::mt19937 dice(1);
    for (std::byte& byte : std::span(bed.memory).subspan(kTransfers)) byte = std::byte(dice());
    Tracer driver(bed, Way::plain);
    Tracer other(bed, way);
    uint64_t last_id = 0;
    for (uint16_t before = 0; blocks > 0 && !testing::Test::HasFailure();) {
        SCOPED_TRACE(testing::Message() << blocks << " blocks before the end");
        Post post(bed, dice, last_id);
        const Trace expected = driver.trace(post);
        const Trace found = other.trace(post);
        ASSERT_FALSE(expected.completions.empty());
        ASSERT_EQ(found.completions, expected.completions);
        ASSERT_EQ(
            std::memcmp(found.transferred.data(), expected.transferred.data(), expected.transferred.size()),
            0);
        compare(found, expected);
        blocks -=
            std::min<size_t>(blocks, uint16_t(expected.record - std::exchange(before, expected.record)));
    }
}

// The send queue's counter has 16 bits, and wraps on the way.
TEST(Differential, TheDirectPathWritesWhatLibmlx5Writes) {
    run(Way::direct, 67'000, [](const Trace& found, const Trace& expected) {
        EXPECT_EQ(found.wqes, expected.wqes);
        EXPECT_EQ(found.record, expected.record);
        EXPECT_EQ(found.doorbell, expected.doorbell);
        EXPECT_EQ(found.receives, expected.receives);
        EXPECT_EQ(found.receive_record, expected.receive_record);
    });
}

TEST(Differential, NeitherCopiesAWqeToTheRegisterIfToldNotTo) {
    setenv("MLX5_SHUT_UP_BF", "1", 1);
    run(Way::direct, 200,
        [](const Trace& found, const Trace& expected) { EXPECT_EQ(found.doorbell, expected.doorbell); });
    unsetenv("MLX5_SHUT_UP_BF");
}

// Their WQEs differ only in a field that no request of ibx's uses, which they leave as it was.
TEST(Differential, TheExtendedCallsDoWhatThePlainOnesDo) {
    run(Way::extended, 5000,
        [](const Trace& found, const Trace& expected) { EXPECT_EQ(found.record, expected.record); });
}

} // namespace
} // namespace ibx::verbs::test
