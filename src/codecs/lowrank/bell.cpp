// The tables are part of the format, so they are made with the four exactly rounded operations
// only.
#include "codecs/lowrank/bell.h"

#include <algorithm>
#include <cmath>

#include "base/constant.h"
#include "base/parallel.h"

namespace shoestring {
namespace {

constexpr size_t kMostLevels = 127;

double variance_at(int width) {
  const int half_octaves = std::clamp(width, 0, 2 * kBellWidths);
  return std::ldexp(half_octaves % 2 == 0 ? 1 : 181.0 / 128, (half_octaves / 2) - (kUnitWidth / 2));
}

// The area under (1 + x^2 / (2 p variance))^-p, where p is 2^squarings.
double area(double from, double to, double variance, int squarings) {
  constexpr int kPoints = 8;
  double sum = 0;
  for (int point = 0; point < kPoints; ++point) {
    const double x = from + ((to - from) * (point + 0.5) / kPoints);
    double height = 1 / (1 + (x * x / (variance * (2 << squarings))));
    for (int i = 0; i < squarings; ++i) height *= height;
    sum += height;
  }
  return sum * (to - from);
}

// Fills in a table, and returns its escape.
uint8_t tabulate(int width, int squarings, Frequencies& table) {
  const double rounding = rounding_at(width);
  std::array<double, kMostLevels + 1> areas{};
  double total = 0;
  for (size_t level = 0; level < areas.size(); ++level) {
    const double from = static_cast<double>(level) - rounding;
    areas[level] = area(std::max(from, 0.0), from + 1, variance_at(width), squarings);
    total += areas[level];
  }

  size_t symbols = 1;
  int taken = 0;
  double beyond = total - areas[0];
  for (size_t level = 1; level < areas.size(); ++level) {
    const double share = areas[level] / total * (kRansTotal / 2.0);
    if (share < 0.125 && level > 1) break;
    const auto frequency = static_cast<uint16_t>(std::max(share + 0.5, 1.0));
    table[symbols++] = frequency;
    table[symbols++] = frequency;
    taken += 2 * frequency;
    beyond -= areas[level];
  }
  table[symbols] = static_cast<uint16_t>(std::max(beyond / total * kRansTotal, 1.0));
  table[0] = static_cast<uint16_t>(kRansTotal - taken - table[symbols]);
  return static_cast<uint8_t>(symbols);
}

std::array<Bells, kBellShapes> make_bells() {
  const DefaultFloatMode mode;
  constexpr std::array<int, kBellShapes> kSquarings = {1, 2, 3, 5};
  std::array<Bells, kBellShapes> made{};
  for (size_t i = 0; i < made.size(); ++i) {
    for (size_t width = 0; width < kBellWidths; ++width) {
      made[i].escapes[width] =
          tabulate(static_cast<int>(width), kSquarings[i], made[i].frequencies[width]);
    }
  }
  return made;
}

}  // namespace

const Bells& bells_of(size_t shape) { return Constant<make_bells>::get()[shape]; }

double rounding_at(int width) {
  const double variance = variance_at(width);
  return variance / ((2.125 * variance) + 0.25);
}

}  // namespace shoestring
