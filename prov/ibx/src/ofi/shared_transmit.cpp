#include "ofi/shared_transmit.h"

namespace ibx::ofi {
namespace {

fi_ops shared_transmit_fid_ops = fid_ops(SharedTransmit::close);

} // namespace

SharedTransmit::SharedTransmit(Domain& owner, const fi_tx_attr* attributes, void* context)
    : Object(FI_CLASS_STX_CTX, shared_transmit_fid_ops, context), domain(owner) {
    owner.refuse_if_inherited();
    if (attributes) require_granted(*attributes, owner.core.settings);
}

} // namespace ibx::ofi
