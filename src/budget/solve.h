// Finding the setting at which a costly measurement comes just under a limit.
#pragma once

#include <functional>

namespace shoestring {

struct Interval {
  double low;
  double high;
};

using Curve = std::function<double(double)>;

// Where the rising `curve` crosses `aim`, or the nearer end of the interval.
double invert(const Curve& curve, double aim, Interval interval);

struct Ceiling {
  double limit;
  double slack;  // how far under the limit is close enough; stubborn curves get up to 4 times this
  double resolution = 0;  // a jump in the cost is not pinned down to closer settings than this
};

// Searches the interval for a cost just under the limit. `measure` gives the true cost, which
// mostly rises with the setting. `predict` is a cheap guess that may learn from each measurement.
//
// Returns whether any setting met the limit. If so, the last one measured is the best found: that
// may take a second call of `measure` with one setting, which must then do as it did before.
bool solve_under_limit(Ceiling ceiling, Interval interval, const Curve& predict,
                       const Curve& measure);

}  // namespace shoestring
