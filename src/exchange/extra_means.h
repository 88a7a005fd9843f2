// Weighted means of numeric extras.
#pragma once

#include <string>
#include <vector>

#include "base/tensor.h"
#include "shoestring/extras.h"

namespace shoestring {

class ExtraMeans {
 public:
  // `weight` is above 0.
  void add(const Extras& extras, double weight);
  Extras means() const;

 private:
  struct Running {
    std::string name;
    bool is_list;
    std::vector<double> means;
    double weight = 0;
    bool is_numeric = true;  // and of one form, in every packet that had it
  };

  std::vector<Running> all_;
  NameIndex names_;
  size_t nbytes_ = 0;
};

}  // namespace shoestring
