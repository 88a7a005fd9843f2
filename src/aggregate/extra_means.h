// Weighted means of numeric extras.
#pragma once

#include <string>
#include <vector>

#include "base/tensor.h"
#include "shoestring/extras.h"

namespace shoestring {

// Throws NonFinite, naming the extra, if one holds a NaN or an infinity.
void check_finite(const Extras& extras);

class ExtraMeans {
 public:
  // They are finite, and `weight` is above 0. If it throws bad_alloc, it may be called again.
  void add(const Extras& extras, double weight);
  Extras means() const;
  size_t nbytes() const { return nbytes_; }

 private:
  struct Running {
    std::string name;
    bool is_list;
    std::vector<double> means;
    double weight = 0;
    bool is_numeric = true;  // and of one form, in every packet that had it
  };

  void enter(const std::string& name, const Extra& extra);

  std::vector<Running> all_;
  NameIndex names_;
  size_t nbytes_ = 0;
};

}  // namespace shoestring
