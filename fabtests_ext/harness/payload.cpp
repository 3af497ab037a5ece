#include "harness/payload.h"

namespace ibx::test {
namespace {

constexpr size_t kGap = 24;

} // namespace

Payload::Payload(Bytes contents, Use use) : use_(use) {
    if (const std::optional<Placement> place = draw_placement(use)) {
        on_gpu_ = std::make_unique<DeviceBuffer>(contents.size(), place->kind, place->device);
        on_gpu_->upload(contents);
    } else {
        on_host_ = std::move(contents);
    }
}

Scattered::Scattered(size_t size, size_t pieces, Use use) : storage_(blank(size + (pieces + 1) * kGap), use) {
    const auto boundary = [&](size_t piece) { return size * piece * (piece + 1) / (pieces * (pieces + 1)); };
    for (size_t piece = 0; piece < pieces; ++piece)
        pieces_.push_back(
            {storage_.data() + boundary(piece) + (piece + 1) * kGap, boundary(piece + 1) - boundary(piece)});
}

Scattered::Scattered(size_t size, size_t pieces) : Scattered(size, pieces, Use::sink) {}

Scattered::Scattered(View contents, size_t pieces) : Scattered(contents.size(), pieces, Use::source) {
    for (const iovec& piece : pieces_) {
        overwrite({static_cast<uint8_t*>(piece.iov_base), piece.iov_len}, contents.first(piece.iov_len));
        contents = contents.subspan(piece.iov_len);
    }
}

Bytes Scattered::gather(Where where) const {
    Bytes joined;
    for (const iovec& piece : pieces_) {
        const auto* start = static_cast<const uint8_t*>(piece.iov_base);
        require(is_blank({start - kGap, kGap}) && is_blank({start + piece.iov_len, kGap}),
                "nothing is written outside the iovecs", where);
        const Bytes bytes = contents_of({start, piece.iov_len});
        joined.insert(joined.end(), bytes.begin(), bytes.end());
    }
    return joined;
}

} // namespace ibx::test
