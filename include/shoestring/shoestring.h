// The whole public API.
#pragma once

#include "shoestring/aggregator.h"
#include "shoestring/all_reduce.h"
#include "shoestring/chain.h"
#include "shoestring/checkpoint.h"
#include "shoestring/error.h"
#include "shoestring/extras.h"
#include "shoestring/interop.h"
#include "shoestring/options.h"
#include "shoestring/packet.h"
#include "shoestring/policy.h"
#include "shoestring/publisher.h"
#include "shoestring/recompute.h"
#include "shoestring/role.h"
#include "shoestring/schedule.h"
#include "shoestring/sender.h"
#include "shoestring/tensor.h"
