// Everything a black-box test needs. The library also supplies main().
#pragma once

#include "harness/child.h"
#include "harness/environment.h"
#include "harness/pair.h"
#include "harness/partner.h"

#include <gtest/gtest.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext_ibx.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
