// How much each rank counts in a mean of updates.
#pragma once

#include <span>
#include <vector>

namespace shoestring {

inline bool is_weight(double weight) { return weight >= 1e-6 && weight <= 1e12; }

// What a rank says of its update.
struct Report {
  float weight = 1;        // such as the samples that have gone into it
  float size = 0;          // its root mean square; NaN if it has a value that is not finite
  bool is_sudden = false;  // as `SizeHistory` has found
};

struct Voice {
  float weight = 1;
  bool is_heard = true;  // if not, the mean is that of the others
};

// Leaves out an update that is not finite, or that is sudden and far larger than most ranks'. One
// that has grown slowly counts, since the others may merely have come to rest.
std::vector<Voice> voices_for(std::span<const Report> reports);

// The weights of those that are heard.
float total_weight(std::span<const Voice> voices);

// Of one rank's updates that have counted.
struct SizeHistory {
  float usual = 0;

  bool is_sudden(float size) const;
  void note(float size);
};

}  // namespace shoestring
